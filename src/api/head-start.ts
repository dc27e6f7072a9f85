import { type ExpectRequest, Started, type StartRequest } from '../domain/host-requests.ts';
import type { Fleet } from '../fleet/index.ts';

/** After that the workflow's own answer is awaited. */
const TIMEOUT_MS = 60_000;

/**
 * Asks hosts directly for what a workflow is about to ask of them. It is only ever a short cut: where it fails, the
 * result is undefined, and the workflow's own way is left.
 */
export class HeadStart {
  readonly #fleet: Fleet;

  constructor(fleet: Fleet) {
    this.#fleet = fleet;
  }

  /** Has the machine made, and kept until `signal` aborts. Resolves once that request has started it. */
  expect(host: string, request: ExpectRequest, signal: AbortSignal): Promise<Started | undefined> {
    return this.#ask(host, '/expect', request, signal);
  }

  start(host: string, request: StartRequest): Promise<Started | undefined> {
    return this.#ask(host, '/start', request);
  }

  async #ask(name: string, path: string, body: object, signal?: AbortSignal): Promise<Started | undefined> {
    try {
      const host = (await this.#fleet.live()).find((candidate) => candidate.name === name);
      const options = { body, signal, timeoutMs: TIMEOUT_MS };
      return (host && (await this.#fleet.channel.ask(host, path, Started.nullable(), options))) ?? undefined;
    } catch {
      return undefined;
    }
  }
}
