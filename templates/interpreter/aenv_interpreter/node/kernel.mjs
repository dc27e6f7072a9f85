// @ts-check
// The JavaScript kernel. The image's Node is 18, which cannot run TypeScript, so the types here are comments.
// Code shares this thread's globals and may declare a `URL` or a `process` of its own, so those are imported.
import { Session } from 'node:inspector';
import process from 'node:process';
import { URL } from 'node:url';
import { Worker } from 'node:worker_threads';
import { CELL, errorOf, formatsOf } from './formats.mjs';
import { send, useBlockingStreams } from './output.mjs';
import { HELPERS, rewrite } from './rewrite.mjs';

/** @typedef {{ id: string, code?: string }} Request Without code, it interrupts the run of that id. */
/** @typedef {import('node:inspector').Runtime.EvaluateReturnType} Evaluation */

const session = new Session();
/** @type {string | undefined} */
let running;
/** @type {unknown} */
let received;

/**
 * V8's console mode allows `await` at the top level, and lets a cell declare a name again.
 * @param {string} expression
 * @returns {Promise<Evaluation>}
 */
function evaluate(expression) {
  const options = { expression, replMode: true, awaitPromise: true, objectGroup: CELL };
  return new Promise((resolve, reject) => {
    session.post('Runtime.evaluate', options, (error, evaluation) =>
      error ? reject(error) : resolve(/** @type {Evaluation} */ (evaluation)),
    );
  });
}

/**
 * The inspector only describes a value. This fetches the value itself.
 * @param {import('node:inspector').Runtime.RemoteObject} described
 */
function valueOf({ objectId, unserializableValue, value }) {
  const argument = objectId ? { objectId } : unserializableValue ? { unserializableValue } : { value };
  const functionDeclaration = `(value) => ${HELPERS}.receive(value)`;
  // A session on its own thread answers before `post` returns.
  session.post('Runtime.evaluate', { expression: HELPERS, objectGroup: CELL }, (_error, { result }) => {
    session.post('Runtime.callFunctionOn', { objectId: result.objectId, functionDeclaration, arguments: [argument] });
  });
  session.post('Runtime.releaseObjectGroup', { objectGroup: CELL });
  const fetched = received;
  received = undefined;
  return fetched;
}

/** @param {string} id */
function finish(id) {
  running = undefined;
  send(id, 'status', { execution_state: 'idle' });
}

/**
 * @param {string} id
 * @param {string} code
 */
async function run(id, code) {
  running = id;
  try {
    const { result, exceptionDetails } = await evaluate(`${rewrite(code, id)}\n//# sourceURL=${CELL}`);
    if (exceptionDetails) throw valueOf(exceptionDetails.exception ?? result);
    // A cell that ends in `main()` lasts until that is done.
    const value = await valueOf(result);
    if (running === id && value !== undefined) send(id, 'execute_result', { data: formatsOf(value) });
  } catch (error) {
    if (running === id) send(id, 'error', errorOf(error));
  }
  if (running === id) finish(id);
}

/** @param {(specifier: string, options?: object) => Promise<Record<string, unknown>>} load */
const helpersFor = (load) => ({
  load,

  /** @param {unknown} value */
  receive: (value) => void (received = value),

  /**
   * As a real `import` does, this fails for a name that the module lacks.
   * @param {string} specifier
   * @param {string[]} names
   */
  async loadNames(specifier, names) {
    const module = await load(specifier);
    const missing = names.find((name) => !(name in module));
    if (missing) throw new SyntaxError(`The module '${specifier}' has no export named '${missing}'`);
    return module;
  },

  /**
   * Never settles once the run was interrupted, so its code goes no further.
   * @param {string} id
   * @param {unknown} [value]
   */
  gate: (id, value) => Promise.resolve(value).finally(() => running === id || new Promise(() => {})),

  /** @param {[string, string | null][]} changes */
  setVariables(changes) {
    for (const [name, value] of changes) {
      if (value === null) delete process.env[name];
      else process.env[name] = value;
    }
  },
});

/** @param {Parameters<typeof helpersFor>[0]} load An `import()` that resolves from the context's folder. */
export function serve(load) {
  const [requests, replies] = process.argv.splice(1).map(Number);
  useBlockingStreams(Number(replies));
  Object.defineProperty(globalThis, HELPERS, { value: helpersFor(load) });
  session.connect();

  // The signal is meant for the programs that the code has started.
  process.on('SIGINT', () => {});
  // An error in a callback must not cost the context its state.
  process.on('uncaughtException', (error) => {
    const { evalue, traceback } = errorOf(error);
    process.stderr.write(`Uncaught ${traceback.join('\n') || evalue}\n`);
  });

  const watchdog = new Worker(new URL('watchdog.mjs', import.meta.url), { workerData: requests, execArgv: [] });
  watchdog.on('message', (/** @type {Request | null} */ request) => {
    if (!request) return;
    if (request.code !== undefined) return void run(request.id, request.code);
    finish(request.id);
    watchdog.postMessage(request.id);
  });
}
