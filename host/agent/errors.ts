import { AenvError, type ErrorKind } from '../../domain/errors.ts';

const KINDS = {
  invalid: 'invalid',
  'not-found': 'not-found',
  exists: 'conflict',
  denied: 'invalid',
  'no-space': 'failed',
  'unknown-user': 'invalid',
  'no-program': 'invalid',
  /** Nothing listens on the port. */
  refused: 'unavailable',
  exhausted: 'exhausted',
  unsupported: 'unsupported',
  failed: 'failed',
  /** The host's own: the connection was lost or closed, and the call may or may not have taken effect. */
  disconnected: 'unavailable',
} as const satisfies Record<string, ErrorKind>;

export type AgentErrorCode = keyof typeof KINDS;

export const isAgentErrorCode = (code: string): code is AgentErrorCode => Object.hasOwn(KINDS, code);

/** A failed call to the guest agent. The code is finer than the kind. */
export class AgentError extends AenvError {
  readonly code: AgentErrorCode;

  constructor(code: AgentErrorCode, message: string, options?: ErrorOptions) {
    super(KINDS[code], message, options);
    this.code = code;
  }
}

export const isAgentError = (error: unknown, code: AgentErrorCode): error is AgentError =>
  error instanceof AgentError && error.code === code;

export const protocolError = (what: string, cause?: unknown): AgentError =>
  new AgentError('failed', `The guest agent sent ${what}.`, { cause });

/** An abort's reason may be any value. */
export const abortReason = (signal: AbortSignal): Error =>
  signal.reason instanceof Error ? signal.reason : new Error(String(signal.reason));

/** What the agent says of a program that is missing, or that is not one. */
export const UNRUNNABLE = ['no-program', 'denied', 'invalid'] as const;
