import { type ServerResponse, STATUS_CODES } from 'node:http';
import type { Logger } from 'pino';
import { z } from 'zod';
import { AenvError, type ErrorKind } from '../../domain/errors.ts';
import { describeIssues } from '../../domain/record.ts';
import { failureOf } from '../../temporal/failures.ts';
import { sendJson } from '../../util/http.ts';

const STATUS: Record<ErrorKind, number> = {
  invalid: 400,
  unsupported: 400,
  unauthenticated: 401,
  forbidden: 403,
  'not-found': 404,
  conflict: 409,
  exhausted: 429,
  failed: 500,
  unavailable: 503,
  'host-lost': 410,
};

/** A failure that E2B's clients recognise by its `error_code`. */
export class CodedError extends AenvError {
  readonly errorCode: string;

  constructor(kind: ErrorKind, errorCode: string, message: string) {
    super(kind, message);
    this.errorCode = errorCode;
  }
}

export const unsupported = (what: string): AenvError =>
  new CodedError('unsupported', 'unsupported', `${what} is not supported yet.`);

/** What Express and its body parser throw for a bad request. */
const ClientError = z.object({ status: z.int().min(400).max(499), message: z.string(), type: z.string().optional() });

export const ErrorBody = z
  .object({ code: z.int().describe('The HTTP status'), message: z.string(), error_code: z.string().optional() })
  .meta({ id: 'Error' });
export type ErrorBody = z.infer<typeof ErrorBody>;

export const VolumeErrorBody = z
  .object({ code: z.string().describe("The HTTP status's name, such as not_found"), message: z.string() })
  .meta({ id: 'VolumeError' });

export function errorBody(thrown: unknown, logger: Logger): ErrorBody {
  const error = failureOf(thrown);
  if (error instanceof AenvError) {
    const body = { code: STATUS[error.kind], message: error.message };
    return error instanceof CodedError ? { ...body, error_code: error.errorCode } : body;
  }
  const { status, message, type } = ClientError.safeParse(error).data ?? {};
  if (status) return { code: status, message: `${type?.startsWith('entity.') ? 'body: ' : ''}${message}` };
  logger.error({ err: error }, 'a request failed');
  return { code: 500, message: "The request failed; the server's log has the cause." };
}

/** Whether the request is to blame, and not the server. */
export function isRefusal(thrown: unknown): boolean {
  const error = failureOf(thrown);
  return error instanceof AenvError && STATUS[error.kind] < 500;
}

export function sendError(res: ServerResponse, error: unknown, logger: Logger): void {
  const body = errorBody(error, logger);
  if (res.headersSent) res.destroy();
  else sendJson(res, body.code, body, body.code === 429 || body.code === 503 ? { 'retry-after': '1' } : {});
}

/** For a volume's content. No rate is limited there, so a 429 would have the SDKs take a full volume for that. */
export function sendVolumeError(res: ServerResponse, error: unknown, logger: Logger): void {
  const { code, message } = errorBody(error, logger);
  const status = code === 429 ? 507 : code;
  const body = { code: STATUS_CODES[status]?.toLowerCase().replaceAll(' ', '_'), message };
  if (res.headersSent) res.destroy();
  else sendJson(res, status, body, status === 503 ? { 'retry-after': '1' } : {});
}

/** Parses part of a request. A failure is a 400 that names the field. */
export function parse<T>(schema: z.ZodType<T>, input: unknown): T {
  const parsed = schema.safeParse(input ?? {});
  if (!parsed.success) throw new AenvError('invalid', describeIssues(parsed.error));
  return parsed.data;
}
