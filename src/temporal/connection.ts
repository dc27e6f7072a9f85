import {
  Client,
  Connection,
  type ConnectionOptions,
  defaultGrpcRetryOptions,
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

const isBusy = (code: number): boolean => code === GRPC_STATUS.resourceExhausted;

/** A busy server or workflow is worth waiting for. One that is down is not: the caller should hear that at once. */
function retryInterceptor(): ReturnType<typeof makeGrpcRetryInterceptor> {
  const backoff = { initialIntervalMs: () => 25, maxIntervalMs: () => 500 };
  const busy = defaultGrpcRetryOptions({ ...backoff, maxAttempts: 100 });
  const broken = defaultGrpcRetryOptions({ ...backoff, maxAttempts: 6 });
  return makeGrpcRetryInterceptor({
    delayFunction: busy.delayFunction,
    retryableDecider: (attempt, status) => (isBusy(status.code) ? busy : broken).retryableDecider(attempt, status),
  });
}

/** Connects at the first call. */
export function temporalClient({ namespace, ...server }: TemporalEndpoint): Client {
  const connection = Connection.lazy({
    ...server,
    interceptors: [retryInterceptor()],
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
