import { isKind } from '../../domain/errors.ts';
import { grpcStatusOf } from '../../temporal/connection.ts';
import { failureOf } from '../../temporal/failures.ts';

/**
 * Whether no host would take the sandbox, as the API server or its workflow found, so that a repeat makes no second one.
 * When it is Temporal that is too busy, the work may be under way.
 */
export function isLackOfRoom(error: unknown): boolean {
  return isKind(failureOf(error), 'exhausted') && grpcStatusOf(error) === undefined;
}
