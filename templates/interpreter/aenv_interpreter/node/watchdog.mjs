// @ts-check
// A thread that passes the server's requests on to the kernel. It still hears an interrupt while the code spins.
import { EventEmitter, once } from 'node:events';
import { Session } from 'node:inspector';
import { Socket } from 'node:net';
import { createInterface } from 'node:readline';
import { setTimeout } from 'node:timers/promises';
import { parentPort, workerData } from 'node:worker_threads';

/** A kernel that has not answered by then is taken to be in a loop. */
const ANSWER_MS = 500;
const NUDGE_MS = 20;

const kernel = /** @type {import('node:worker_threads').MessagePort} */ (parentPort);
/** Emits a run's id each time that the kernel says it has stopped that run. */
const stops = new EventEmitter();
kernel.on('message', (/** @type {string} */ id) => stops.emit(id));

/** Ends whatever the kernel is executing or, if that is nothing, the next thing that it executes. */
async function terminate() {
  const session = new Session();
  session.connectToMainThread();
  // An idle kernel confirms only once it has had more to execute.
  const nudges = setInterval(() => kernel.postMessage(null), NUDGE_MS);
  await new Promise((resolve) => session.post('Runtime.terminateExecution', resolve));
  clearInterval(nudges);
  session.disconnect();
}

/**
 * Returns with no termination pending, which would hit the next run.
 * @param {import('./kernel.mjs').Request} request
 */
async function interrupt(request) {
  const stopped = once(stops, request.id);
  for (;;) {
    // Again each time, since what was terminated may have been its handler.
    kernel.postMessage(request);
    if (await Promise.race([stopped, setTimeout(ANSWER_MS)])) return;
    await terminate();
  }
}

for await (const line of createInterface(new Socket({ fd: workerData, writable: false }))) {
  const request = /** @type {import('./kernel.mjs').Request} */ (JSON.parse(line));
  if (request.code === undefined) await interrupt(request);
  else kernel.postMessage(request);
}
// A kernel that outlived the server could never be reached again.
process.kill(process.pid, 'SIGKILL');
