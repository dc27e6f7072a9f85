import { createContext, type ReactNode, use, useLayoutEffect, useState, useSyncExternalStore } from 'react';
import { z } from 'zod';

const STORED = 'aenv.theme';
const Choice = z.enum(['system', 'light', 'dark']).catch('system');
type Choice = z.infer<typeof Choice>;

const ThemeContext = createContext<{ choice: Choice; isDark: boolean; choose: (choice: Choice) => void }>({
  choice: 'system',
  isDark: false,
  choose: () => undefined,
});

const systemIsDark = matchMedia('(prefers-color-scheme: dark)');

function onSystemChange(notify: () => void): () => void {
  systemIsDark.addEventListener('change', notify);
  return () => systemIsDark.removeEventListener('change', notify);
}

/** Undefined where the browser refuses it. */
function storage(): Storage | undefined {
  try {
    return localStorage;
  } catch {
    return undefined;
  }
}

export function ThemeProvider({ children }: { children: ReactNode }): ReactNode {
  const [choice, setChoice] = useState(() => Choice.parse(storage()?.getItem(STORED)));
  const bySystem = useSyncExternalStore(onSystemChange, () => systemIsDark.matches);
  const isDark = choice === 'system' ? bySystem : choice === 'dark';
  useLayoutEffect(() => {
    document.documentElement.style.colorScheme = isDark ? 'dark' : 'light';
  }, [isDark]);
  function choose(next: Choice): void {
    setChoice(next);
    storage()?.setItem(STORED, next);
  }
  return <ThemeContext value={{ choice, isDark, choose }}>{children}</ThemeContext>;
}

export const useIsDark = (): boolean => use(ThemeContext).isDark;

export function ThemePicker(): ReactNode {
  const { choice, choose } = use(ThemeContext);
  return (
    <select aria-label="Theme" value={choice} onChange={({ target }) => choose(Choice.parse(target.value))}>
      <option value="system">Auto</option>
      <option value="light">Light</option>
      <option value="dark">Dark</option>
    </select>
  );
}
