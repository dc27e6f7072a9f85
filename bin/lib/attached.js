import { spawn } from 'child_process';
import os from 'os';
import { findProgram } from './steps.js';

const STOP_SIGNALS = ['SIGINT', 'SIGTERM', 'SIGHUP', 'SIGUSR2'];
const PARENT_POLL_MS = 100;

/**
 * Runs a program in this process's place: it shares the terminal, gets the signals that stop us, is waited for however
 * long it takes to stop, and dies if we are killed. Gives its exit status as a shell would, and whether we were told to
 * stop. With `onOutput`, its standard output goes there instead.
 */
export function runAttached(program, args, { env, cwd, onOutput } = {}) {
  const setpriv = findProgram('setpriv');
  const command = setpriv ? [setpriv, '--pdeathsig', 'KILL', '--', program, ...args] : [program, ...args];
  let interrupted = false;
  const forward = (signal) => {
    interrupted = true;
    child.kill(signal);
  };
  for (const signal of STOP_SIGNALS) process.on(signal, forward);
  const stdio = ['inherit', onOutput ? 'pipe' : 'inherit', 'inherit'];
  const child = spawn(command[0], command.slice(1), { env, cwd, stdio });
  if (onOutput) child.stdout.setEncoding('utf8').on('data', onOutput);

  return new Promise((resolve, reject) => {
    child.once('error', reject);
    child.once('close', (status, signal) => {
      resolve({ status: signal ? 128 + os.constants.signals[signal] : status, interrupted });
    });
  }).finally(() => {
    for (const signal of STOP_SIGNALS) process.removeListener(signal, forward);
  });
}

/** Kills this process when its parent dies, unless it has been told to stop by then and may be saving its work. */
export function endWithParent() {
  const parent = process.ppid;
  const timer = setInterval(() => {
    if (process.ppid !== parent) process.kill(process.pid, 'SIGKILL');
  }, PARENT_POLL_MS).unref();
  for (const signal of STOP_SIGNALS) {
    process.prependOnceListener(signal, () => {
      clearInterval(timer);
      // Listening must not swallow a signal that nobody else handles.
      if (process.listenerCount(signal) === 0) process.kill(process.pid, signal);
    });
  }
}
