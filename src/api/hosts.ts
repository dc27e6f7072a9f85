import type { z } from 'zod';
import { AenvError } from '../domain/errors.ts';
import { HOST_HEADERS, HostedSandbox, type HostRecord } from '../domain/host.ts';
import type { SnapshotRef } from '../domain/manifest.ts';
import type { ClusterSecret } from '../domain/secrets.ts';
import { SingleFlight } from '../domain/single-flight.ts';
import { registeredHosts } from '../store/hosts.ts';
import type { ObjectStore } from '../store/object-store.ts';

const REFRESH_MS = 5_000;
const ANSWER_TIMEOUT_MS = 10_000;
const MAX_ROUTES = 200_000;

export interface Located {
  id: string;
  host: HostRecord;
}

export const hostUnreachable = (host: HostRecord, cause: unknown): AenvError =>
  new AenvError('unavailable', `Host ${host.name} cannot be reached; try again shortly.`, { cause });

/** The hosts, and which of them runs a sandbox. It needs the store and the hosts themselves, never Temporal. */
export class Hosts {
  readonly token: string;
  readonly #store: ObjectStore;
  readonly #reading = new SingleFlight<HostRecord[]>();
  /** Host names by sandbox id, oldest first. */
  readonly #routes = new Map<string, string>();
  #known: HostRecord[] = [];
  #readAt = 0;

  constructor(store: ObjectStore, secret: ClusterSecret) {
    this.#store = store;
    this.token = secret.hostToken;
  }

  /** The host that a new sandbox starts on. */
  async place(snapshot?: SnapshotRef): Promise<string> {
    const hosts = await this.#all();
    const host = hosts.find(({ name }) => name === snapshot?.host) ?? hosts[0];
    if (!host) throw new AenvError('unavailable', 'No host has registered yet; try again shortly.');
    return host.name;
  }

  remember(id: string, host: string): void {
    this.#routes.set(id, host);
    const [oldest] = this.#routes.keys();
    if (oldest !== undefined && this.#routes.size > MAX_ROUTES) this.forget(oldest);
  }

  forget(id: string): void {
    this.#routes.delete(id);
  }

  /** Where a sandbox runs, or undefined if it does not. */
  async locate(id: string): Promise<Located | undefined> {
    const name = this.#routes.get(id);
    const host = (await this.#all()).find((candidate) => candidate.name === name);
    return host ? { id, host } : this.#search(`/sandboxes/${id}`);
  }

  /** A signed file URL names no sandbox, so the hosts try their sandboxes' tokens on it. */
  locateSigner(url: string, method: string): Promise<Located | undefined> {
    return this.#search(`/signer?${new URLSearchParams({ url, method }).toString()}`);
  }

  async #search(path: string): Promise<Located | undefined> {
    const answers = await Promise.allSettled(
      (await this.#all()).map(async (host) => ({ host, sandbox: await this.#ask(host, path, HostedSandbox) })),
    );
    const [found] = answers
      .flatMap((answer) => (answer.status === 'fulfilled' ? answer.value : []))
      .flatMap(({ host, sandbox }) => (sandbox ? { host, ...sandbox } : []))
      .sort((a, b) => b.epoch - a.epoch);
    if (found) {
      this.remember(found.id, found.host.name);
      return found;
    }
    // A silent host may have it, and "not running" would make the client give the sandbox up.
    const silent = answers.find((answer) => answer.status === 'rejected');
    if (silent) throw silent.reason;
    return undefined;
  }

  async #ask<T>(host: HostRecord, path: string, schema: z.ZodType<T>): Promise<T | undefined> {
    try {
      const headers = { [HOST_HEADERS.token]: this.token };
      const response = await fetch(host.url + path, { headers, signal: AbortSignal.timeout(ANSWER_TIMEOUT_MS) });
      const text = await response.text();
      return response.status === 404 ? undefined : schema.parse(JSON.parse(text));
    } catch (cause) {
      throw hostUnreachable(host, cause);
    }
  }

  /** Traffic does not wait for the store: it gets the last list while a new one is read. */
  async #all(): Promise<HostRecord[]> {
    if (this.#known.length > 0 && Date.now() < this.#readAt + REFRESH_MS) return this.#known;
    const reading = this.#reading.run('', async () => {
      this.#readAt = Date.now();
      return (this.#known = await registeredHosts(this.#store));
    });
    if (this.#known.length === 0) return reading;
    reading.catch(() => undefined);
    return this.#known;
  }
}
