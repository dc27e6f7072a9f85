// xterm.js under a content security policy that allows no inline style.
import { FitAddon } from '@xterm/addon-fit';
import { Terminal } from '@xterm/xterm';

const THEME = { background: '#0d1016', foreground: '#dfe3ea', cursor: '#dfe3ea', selectionBackground: '#33415e' };

/** A style sheet gets the page's nonce, and a style attribute is set through the CSSOM. */
function createElement(tag: string): HTMLElement {
  const element = Document.prototype.createElement.call(document, tag);
  if (tag === 'style') element.nonce = document.querySelector<HTMLElement>('script[nonce]')?.nonce ?? '';
  element.setAttribute = (name, value) => {
    if (name === 'style') element.style.cssText = value;
    else Element.prototype.setAttribute.call(element, name, value);
  };
  return element;
}

const compliantDocument = new Proxy(document, {
  get(target, name) {
    const value: unknown = name === 'createElement' ? createElement : Reflect.get(target, name);
    return typeof value === 'function' ? (value.bind(target) as unknown) : value;
  },
});

/** It fills `element`, and follows its size. `onLeave` is for the keys that take the focus out, since Tab is the shell's. */
export function openTerminal(element: HTMLElement, onLeave: () => void): { terminal: Terminal; close: () => void } {
  const terminal = new Terminal({
    documentOverride: compliantDocument,
    theme: THEME,
    fontFamily: getComputedStyle(element).fontFamily,
    fontSize: 13,
    scrollback: 10_000,
    // A guest could otherwise hide any address behind its text.
    linkHandler: { activate: () => undefined },
  });
  const fit = new FitAddon();
  terminal.loadAddon(fit);
  // It takes its scroll bar's style sheet from the real document, whatever it is given.
  Object.assign(document, { createElement });
  try {
    terminal.open(element);
  } finally {
    Reflect.deleteProperty(document, 'createElement');
  }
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
    },
  };
}
