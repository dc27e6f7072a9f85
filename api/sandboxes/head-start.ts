import { setTimeout as sleep } from 'node:timers/promises';
import type { HostRecord } from '../../domain/hosts/host.ts';
import type { AwaitedCall, Done, ReserveRequest, StartRequest } from '../../domain/hosts/requests.ts';
import type { Fleet } from '../../fleet/index.ts';
import type { RpcMethod, RpcRequest, RpcResponse } from '../../fleet/rpc.ts';

/** After that the workflow's own answer is awaited. */
const TIMEOUT_MS = 60_000;
/** A host that takes longer to reserve room has the last word when the workflow asks. */
const VERDICT_TIMEOUT_MS = 3_000;

/**
 * Calls hosts directly for what a workflow is about to have them do. It is only ever a short cut: where it fails, the
 * result is undefined, and the workflow's own way is left.
 */
export class HeadStart {
  readonly #fleet: Fleet;

  constructor(fleet: Fleet) {
    this.#fleet = fleet;
  }

  /** Has room reserved and the machine made, both until `signal` aborts. Gives the host's refusal, if it has no room. */
  reserve(name: string, request: ReserveRequest, signal: AbortSignal): Promise<string | undefined> {
    const verdict = this.#call(name, 'reserve', request, signal).then((response) => response?.refusal);
    return Promise.race([verdict, sleep(VERDICT_TIMEOUT_MS, undefined, { ref: false })]);
  }

  /** As `reserve`, for a sandbox that last paused on that host. Resolves once that call has started the machine. */
  expect(host: string, call: AwaitedCall, signal: AbortSignal): Promise<Done | undefined> {
    return this.#call(host, 'expect', call, signal);
  }

  start(host: string, request: StartRequest): Promise<Done | undefined> {
    return this.#call(host, 'start', request);
  }

  /** Resolves once that request has stopped the sandbox's machine. With `early`, the host begins to save it now. */
  pause(early: boolean, host: string, call: AwaitedCall, signal: AbortSignal): Promise<Done | undefined> {
    return this.#call(host, early ? 'expectPause' : 'outcome', call, signal);
  }

  async #find(name: string): Promise<HostRecord | undefined> {
    return (await this.#fleet.live()).find((candidate) => candidate.name === name);
  }

  async #call<M extends RpcMethod>(
    name: string,
    method: M,
    request: RpcRequest<M>,
    signal?: AbortSignal,
  ): Promise<NonNullable<RpcResponse<M>> | undefined> {
    try {
      const host = await this.#find(name);
      return (
        (host && (await this.#fleet.channel.call(host, method, request, { signal, timeoutMs: TIMEOUT_MS }))) ??
        undefined
      );
    } catch {
      return undefined;
    }
  }
}
