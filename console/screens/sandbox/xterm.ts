// xterm.js under a content security policy that allows no inline style.
import { FitAddon } from '@xterm/addon-fit';
import { Terminal } from '@xterm/xterm';

const THEME = { background: '#0d1016', foreground: '#dfe3ea', cursor: '#dfe3ea', selectionBackground: '#33415e' };

/**
 * Stands in for the document's own while a terminal is open, since xterm.js heeds `documentOverride` only in places. A
 * style sheet gets the page's nonce, and a span's style attribute is set through the CSSOM.
 */
function createElement(tag: string, options?: ElementCreationOptions): HTMLElement {
  const element = Document.prototype.createElement.call(document, tag, options);
  if (tag === 'style') element.nonce = document.querySelector<HTMLElement>('script[nonce]')?.nonce ?? '';
  if (tag !== 'span') return element;
  element.setAttribute = (name, value) => {
    if (name === 'style') element.style.cssText = value;
    else Element.prototype.setAttribute.call(element, name, value);
  };
  return element;
}

/** It fills `element`, and follows its size. `onLeave` is for the keys that take the focus out, since Tab is the shell's. */
export function openTerminal(element: HTMLElement, onLeave: () => void): { terminal: Terminal; close: () => void } {
  const terminal = new Terminal({
    theme: THEME,
    fontFamily: getComputedStyle(element).fontFamily,
    fontSize: 13,
    scrollback: 10_000,
    // A guest could otherwise hide any address behind its text.
    linkHandler: { activate: () => undefined },
  });
  const fit = new FitAddon();
  terminal.loadAddon(fit);
  Object.assign(document, { createElement });
  terminal.open(element);
  terminal.attachCustomKeyEventHandler(({ key, shiftKey, type }) => {
    if (key !== 'Escape' || !shiftKey) return true;
    if (type === 'keydown') onLeave();
    return false;
  });
  const observer = new ResizeObserver(() => element.clientWidth > 0 && fit.fit());
  observer.observe(element);
  fit.fit();
  terminal.focus();
  return {
    terminal,
    close() {
      observer.disconnect();
      terminal.dispose();
      Reflect.deleteProperty(document, 'createElement');
    },
  };
}
