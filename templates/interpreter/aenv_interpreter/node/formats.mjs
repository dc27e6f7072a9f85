// @ts-check
// A cell's value or error, in Jupyter's forms.
import { inspect, types } from 'node:util';

/** The file name that a cell has in a stack. */
export const CELL = 'cell';

/** A result that is larger comes without its structured form, as in Python. */
const MAX_VALUES = 1_000_000;
const KERNEL_FRAME = /^\s+at .*(\/aenv_interpreter\/node\/|\/nodejs\/acorn\/|node:inspector)/;

/** @param {unknown} value */
function structured(value) {
  if (!value || !(Array.isArray(value) || Object.getPrototypeOf(value) === Object.prototype)) return undefined;
  let left = MAX_VALUES;
  try {
    const text = JSON.stringify(value, (_key, /** @type {unknown} */ item) => {
      if (--left < 0) throw new RangeError('Too many values.');
      return typeof item === 'bigint' ? String(item) : item;
    });
    return /** @type {unknown} */ (JSON.parse(text));
  } catch {
    // The code has succeeded, and its result has a text.
    return undefined;
  }
}

/**
 * A string is sent as a literal that Python reads, because the server takes the quotes off.
 * @param {unknown} value
 */
export const formatsOf = (value) => ({
  'text/plain': typeof value === 'string' ? JSON.stringify(value) : inspect(value),
  'application/json': structured(value),
});

/** @param {unknown} thrown */
export function errorOf(thrown) {
  if (!types.isNativeError(thrown) && !(thrown instanceof Error)) {
    return { ename: 'Error', evalue: typeof thrown === 'string' ? thrown : inspect(thrown), traceback: [] };
  }
  const lines = String(thrown.stack).split('\n');
  const kernel = lines.findIndex((line) => KERNEL_FRAME.test(line));
  const traceback = kernel < 0 ? lines : lines.slice(0, kernel);
  return { ename: String(thrown.name), evalue: String(thrown.message), traceback };
}
