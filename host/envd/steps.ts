// How a call that can change a sandbox becomes a step.
import { randomBytes } from 'node:crypto';
import type { StepOutcome, StepStart } from '../../domain/timeline/steps.ts';
import { messageOf } from '../../util/errors.ts';
import { isAgentError } from '../agent/errors.ts';
import { EnvdError, toEnvdError } from './errors.ts';
import type { EnvdSandbox } from './exchange.ts';

export type Recorded = Pick<EnvdSandbox, 'steps' | 'checkpoints'>;

export function beginStep({ steps }: Recorded, start: StepStart): string {
  const key = randomBytes(9).toString('base64url');
  steps?.begin(key, start);
  return key;
}

/** With checkpoints the answer waits for `durable`. Without, nothing of the record is in its way. */
export async function beforeAnswer({ checkpoints }: Recorded, durable: Promise<void> | undefined): Promise<void> {
  if (!checkpoints) return void durable?.catch(() => undefined);
  await durable?.catch((cause: unknown) => {
    throw new EnvdError('internal', `The step ran, but a lost host could undo it. ${messageOf(cause)}`, { cause });
  });
}

export function outcomeOfFailure(error: unknown): StepOutcome {
  const failure = toEnvdError(error);
  if (!failure || ['canceled', 'unavailable'].includes(failure.code)) return { cause: 'interrupted' };
  return { error: failure.message, cause: isAgentError(error, 'no-space') ? 'disk-full' : undefined };
}

/** Runs a change to files as a step. `work` may add to `start.paths` as it learns them. */
export async function asStep<T>(sandbox: Recorded, start: StepStart, work: () => Promise<T>): Promise<T> {
  const key = beginStep(sandbox, start);
  const end = (outcome?: StepOutcome): Promise<void> =>
    beforeAnswer(sandbox, sandbox.steps?.end(key, { ...outcome, paths: start.paths }));
  const result = await work().catch(async (error: unknown) => {
    await end(outcomeOfFailure(error));
    throw error;
  });
  await end();
  return result;
}
