import { Context } from '@temporalio/activity';
import { ApplicationFailure } from '@temporalio/common';
import { AenvError, mayPass } from '../domain/errors.ts';

const HEARTBEAT_MS = 1_000;

/**
 * Wraps an activity's work. It heartbeats, so that a dead worker's task is retried within seconds, and an `AenvError`
 * crosses to the workflow as a failure whose type is its kind. The heartbeats carry what the work last reported.
 */
export const activity =
  <Input, Output>(work: (input: Input, context: Context, report: (progress: unknown) => void) => Promise<Output>) =>
  async (input: Input): Promise<Output> => {
    const context = Context.current();
    let progress: unknown;
    const timer = setInterval(() => context.heartbeat(progress), HEARTBEAT_MS);
    try {
      return await work(input, context, (latest) => (progress = latest));
    } catch (error) {
      if (!(error instanceof AenvError)) throw error;
      const { message, kind } = error;
      const failure = ApplicationFailure.create({ message, type: kind, nonRetryable: !mayPass(error) });
      // Its trace would show only this wrapper, and bury the message in Temporal UI.
      throw Object.assign(failure, { stack: '' });
    } finally {
      clearInterval(timer);
    }
  };

/** Has each activity wait for `check`, whose failure is retried, and shows its work to `track`. */
export function guarded<T extends object>(
  activities: T,
  check: () => Promise<void>,
  track: (work: Promise<unknown>) => Promise<unknown>,
): T {
  const guard = activity<void, void>(check);
  const entries = Object.entries(activities as Record<string, (input: unknown) => Promise<unknown>>);
  return Object.fromEntries(
    entries.map(([name, run]) => [name, (input: unknown) => guard().then(() => track(run(input)))]),
  ) as T;
}

export const workflowIdOf = ({ info }: Context): string => info.workflowExecution?.workflowId ?? '';
