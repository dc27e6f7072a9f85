import './api/no-eval.ts';
import { createRoot } from 'react-dom/client';
import { BrowserRouter } from 'react-router';
import { App } from './app.tsx';
import { SessionGate } from './session/gate.tsx';
import { ThemeProvider } from './ui/theme.tsx';

createRoot(document.body.appendChild(document.createElement('div'))).render(
  // Without transitions a navigation renders at once, so no reload finds a history entry that lacks the key.
  <BrowserRouter basename="/console" useTransitions={false}>
    <ThemeProvider>
      <SessionGate>
        <App />
      </SessionGate>
    </ThemeProvider>
  </BrowserRouter>,
);
