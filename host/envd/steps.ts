// How a call that can change a sandbox becomes a step.
import { randomBytes } from 'node:crypto';
import { STEP_INTERRUPTED, type StepStart } from '../../domain/timeline/steps.ts';
import { messageOf } from '../../util/errors.ts';
import { isAgentError } from '../agent/errors.ts';
import { EnvdError, toEnvdError } from './errors.ts';
import type { EnvdSandbox } from './exchange.ts';

export type Recorded = Pick<EnvdSandbox, 'steps' | 'checkpoints' | 'gone'>;

export function beginStep({ steps }: Recorded, start: StepStart): string {
  const key = randomBytes(9).toString('base64url');
  steps?.begin(key, start);
  return key;
}

/** With checkpoints the answer waits for `durable`. Without, nothing of the record is in its way. */
export async function beforeAnswer({ checkpoints, gone }: Recorded, durable: Promise<void> | undefined): Promise<void> {
  if (!checkpoints) return void durable?.catch(() => undefined);
  await durable?.catch((cause: unknown) => {
    if (gone.aborted) throw new EnvdError('internal', STEP_INTERRUPTED, { cause });
    throw new EnvdError('internal', `The step ran, but a lost host could undo it. ${messageOf(cause)}`, { cause });
  });
}

/** Ends a step that has failed, and throws its error. It may have changed something before that. */
export async function failStep(sandbox: Recorded, key: string, error: unknown, paths?: string[]): Promise<never> {
  const failure = toEnvdError(error);
  if (!failure || ['canceled', 'unavailable'].includes(failure.code)) {
    sandbox.steps?.end(key, { paths, cause: 'interrupted' }).catch(() => undefined);
  } else {
    const cause = isAgentError(error, 'no-space') ? 'disk-full' : undefined;
    await beforeAnswer(sandbox, sandbox.steps?.end(key, { paths, cause, error: failure.message }));
  }
  throw error;
}

/** Runs a change to files as a step. `work` may add to `start.paths` as it learns them. */
export async function asStep<T>(sandbox: Recorded, start: StepStart, work: () => Promise<T>): Promise<T> {
  const key = beginStep(sandbox, start);
  const result = await work().catch((error: unknown) => failStep(sandbox, key, error, start.paths));
  await beforeAnswer(sandbox, sandbox.steps?.end(key, { paths: start.paths }));
  return result;
}
