import { Context } from '@temporalio/activity';
import { ApplicationFailure } from '@temporalio/common';
import { AenvError } from '../domain/errors.ts';

const HEARTBEAT_MS = 1_000;

/**
 * Wraps an activity's work. It heartbeats, so that a dead worker's task is retried within seconds, and an `AenvError`
 * crosses to the workflow as a failure whose type is its kind.
 */
export const activity =
  <Input, Output>(work: (input: Input, context: Context) => Promise<Output>) =>
  async (input: Input): Promise<Output> => {
    const context = Context.current();
    const timer = setInterval(() => context.heartbeat(), HEARTBEAT_MS);
    try {
      return await work(input, context);
    } catch (error) {
      if (!(error instanceof AenvError)) throw error;
      const { message, kind } = error;
      throw ApplicationFailure.create({ message, type: kind, nonRetryable: kind !== 'unavailable' });
    } finally {
      clearInterval(timer);
    }
  };

export const workflowIdOf = ({ info }: Context): string => info.workflowExecution?.workflowId ?? '';
