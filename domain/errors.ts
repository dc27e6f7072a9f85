export const ERROR_KINDS = [
  'invalid',
  'unauthenticated',
  'forbidden',
  'not-found',
  'conflict',
  'unsupported',
  'exhausted',
  'unavailable',
  'host-lost',
  'failed',
] as const;
export type ErrorKind = (typeof ERROR_KINDS)[number];

/**
 * A failure whose message is written for the user: one sentence, with the remedy where there is one. The kind picks
 * the HTTP status and survives the trip through Temporal. Only `unavailable` is worth retrying.
 */
export class AenvError extends Error {
  override readonly name = 'AenvError';
  readonly kind: ErrorKind;

  constructor(kind: ErrorKind, message: string, options?: ErrorOptions) {
    super(message, options);
    this.kind = kind;
  }
}

/** A failure that the caller acts on, so that it must not be retried, whatever its kind. */
export class FinalError extends AenvError {}

/** Whether a retry may help, as after an outage or a bug. */
export const mayPass = (error: unknown): boolean =>
  !(error instanceof AenvError) || (error.kind === 'unavailable' && !(error instanceof FinalError));

export const isErrorKind = (value: unknown): value is ErrorKind => ERROR_KINDS.some((kind) => kind === value);

export const isKind = (error: unknown, ...kinds: ErrorKind[]): error is AenvError =>
  error instanceof AenvError && kinds.includes(error.kind);
