import type { Context } from '@temporalio/activity';
import { AenvError, messageOf } from '../domain/errors.ts';
import { SingleFlight } from '../domain/single-flight.ts';
import { activity } from './define.ts';

const MAX_FAILURES = 3;

export type LongWork = <Input, Output>(
  work: (input: Input, context: Context) => Promise<Output>,
  options?: { attempts?: number },
) => (input: Input) => Promise<Output>;

/**
 * Wraps activities that may take hours. The work goes on when its attempt times out, and the next attempt joins it. An
 * error that might pass becomes final after a few attempts, because a build has a user waiting for it.
 */
export function longWork(stopping: AbortSignal): LongWork {
  const shuttingDown = new AenvError('unavailable', 'The host is stopping.');
  return <Input, Output>(
    work: (input: Input, context: Context) => Promise<Output>,
    { attempts = MAX_FAILURES } = {},
  ) => {
    const running = new SingleFlight<Output>();
    return activity(async (input: Input, context) => {
      const { cancelled, cancellationSignal, info } = context;
      try {
        return await Promise.race([running.run(JSON.stringify(input), () => work(input, context)), cancelled]);
      } catch (error) {
        if (stopping.aborted || cancellationSignal.aborted) throw shuttingDown;
        const mayPass = !(error instanceof AenvError) || error.kind === 'unavailable';
        if (!mayPass || info.attempt < attempts) throw error;
        throw new AenvError('failed', messageOf(error), { cause: error });
      }
    });
  };
}
