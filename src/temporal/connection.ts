import {
  Client,
  Connection,
  type ConnectionOptions,
  defaultGrpcRetryOptions,
  type GrpcRetryOptions,
  isGrpcServiceError,
  makeGrpcRetryInterceptor,
} from '@temporalio/client';

export interface TemporalEndpoint extends Pick<ConnectionOptions, 'tls'> {
  address: string;
  namespace: string;
  apiKey?: string;
  metadata?: Record<string, string>;
}

export const GRPC_STATUS = {
  invalidArgument: 3,
  deadlineExceeded: 4,
  notFound: 5,
  alreadyExists: 6,
  resourceExhausted: 8,
  unavailable: 14,
} as const;

const BACKOFF = { initialIntervalMs: () => 25, maxIntervalMs: () => 500 };
const BUSY = defaultGrpcRetryOptions({ ...BACKOFF, maxAttempts: 100 });
const BROKEN = defaultGrpcRetryOptions({ ...BACKOFF, maxAttempts: 6 });

/**
 * The retries of one call. A busy server or workflow is worth waiting for. One that is down is not: the caller should
 * hear that at once. So only failures in a row count against that.
 */
export function retryPolicy(): GrpcRetryOptions {
  let [busy, broken] = [0, 0];
  return {
    delayFunction: BUSY.delayFunction,
    retryableDecider(_attempt, status) {
      const code: number = status.code;
      if (code !== GRPC_STATUS.resourceExhausted) return BROKEN.retryableDecider(++broken, status);
      broken = 0;
      return BUSY.retryableDecider(++busy, status);
    },
  };
}

/** Connects at the first call. */
export function temporalClient({ namespace, ...server }: TemporalEndpoint): Client {
  const connection = Connection.lazy({
    ...server,
    interceptors: [(options, nextCall) => makeGrpcRetryInterceptor(retryPolicy())(options, nextCall)],
    channelArgs: {
      'grpc.initial_reconnect_backoff_ms': 50,
      'grpc.max_reconnect_backoff_ms': 500,
      'grpc.max_receive_message_length': 128 * 1024 * 1024,
      'grpc.enable_http_proxy': 0,
    },
  });
  return new Client({ connection, namespace });
}

/** The status of the gRPC failure behind `error`, if there is one. */
export function grpcStatusOf(error: unknown): number | undefined {
  for (let cause = error; cause instanceof Error; cause = cause.cause) {
    if (isGrpcServiceError(cause)) return cause.code;
  }
  return undefined;
}
