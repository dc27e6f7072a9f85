import { DatabaseOutage } from '../../db/database.ts';
import { AenvError, isKind } from '../../domain/errors.ts';
import type { HostRecord } from '../../domain/hosts/host.ts';
import { CLIENT_STATE, type Sandbox, type SandboxStatus } from '../../domain/sandbox.ts';
import { hostUnreachable } from '../../fleet/channel/index.ts';
import type { Fleet } from '../../fleet/index.ts';
import type { RpcRequest } from '../../fleet/rpc.ts';
import { failureOf } from '../../temporal/failures.ts';
import { SingleFlight } from '../../util/single-flight.ts';
import type { Sandboxes } from '../sandboxes/index.ts';
import type { RouteCache } from './route-cache.ts';
import type { Signers } from './signers.ts';

/** Within the 60 s after which the SDKs give up. */
const SETTLE_TIMEOUT_MS = 45_000;
const VERDICT_TIMEOUT_MS = 2_000;

export interface Located {
  id: string;
  host: HostRecord;
  /** Whether it would go on from a checkpoint, where that is known. */
  recovers?: boolean;
}

/** Its machine is lost, and its workflow has yet to start another. */
export class Recovering extends AenvError {
  constructor(id: string) {
    super('unavailable', `Sandbox ${id} is recovering from its newest checkpoint; try again shortly.`);
  }
}

/** Paused or suspended: it has no machine. */
export interface Dormant {
  dormant: Sandbox;
}

/** Undefined: it does not exist, has ended, or its host is lost. */
export type Location = Located | Dormant | undefined;

export interface LocatorOptions {
  fleet: Fleet;
  routes: RouteCache;
  sandboxes: Sandboxes;
  signers: Signers;
}

/** Finds the host that runs a sandbox. While it does run, that works without Temporal and without the database. */
export class Locator {
  readonly #options: LocatorOptions;
  readonly #calls = new SingleFlight<Location>();

  constructor(options: LocatorOptions) {
    this.#options = options;
  }

  /** Where the sandbox ran last, which may be out of date. */
  async guess(id: string): Promise<Located | undefined> {
    const { fleet, routes } = this.#options;
    const name = routes.get(id);
    const host = (await fleet.live()).find((candidate) => candidate.name === name);
    return host && { id, host };
  }

  /** Calls are not shared: one that began earlier could miss a resume that has been answered since. */
  locate(id: string): Promise<Location> {
    return this.#options.sandboxes.lookUp(id).then(
      (sandbox) => sandbox && this.#locationOf(sandbox),
      async (error: unknown) => {
        // Temporal and the database are both down, as when they share a PostgreSQL server.
        const { found } = await this.#askAllHosts('findSandbox', { id });
        if (!found) throw error;
        return found;
      },
    );
  }

  /** For a sandbox that its host does not have. Waits for the pause or the move that is under way. */
  settle(id: string): Promise<Location> {
    const { sandboxes } = this.#options;
    return this.#calls.run(`settle ${id}`, async () => {
      const sandbox = await sandboxes.lookUp(id);
      return sandbox && this.#after(sandbox, sandboxes.settled(id, SETTLE_TIMEOUT_MS));
    });
  }

  /** For a call that has broken off: whether the sandbox has checkpoints, and was not just killed or paused. */
  async wasInterrupted(id: string): Promise<boolean> {
    const { sandboxes } = this.#options;
    const sandbox = await sandboxes.lookUp(id).catch(() => undefined);
    if (!sandbox?.facts.checkpoints || CLIENT_STATE[sandbox.status.state] !== 'running') return false;
    return sandboxes.settled(id, VERDICT_TIMEOUT_MS).then(
      ({ state }) => CLIENT_STATE[state] === 'running',
      (error: unknown) => !isKind(failureOf(error), 'not-found'),
    );
  }

  /** Wakes a suspended sandbox, or resumes a paused one. A suspended one may have been paused meanwhile. */
  wake({ dormant: sandbox }: Dormant): Promise<Location> {
    const { facts, status } = sandbox;
    const { id, autoResumeSeconds: timeoutSeconds } = facts;
    const resume = status.state === 'paused' && timeoutSeconds !== undefined ? { timeoutSeconds } : undefined;
    return this.#calls.run(`wake ${status.state} ${id}`, () =>
      this.#after(sandbox, this.#options.sandboxes.wake(id, resume)),
    );
  }

  /** A signed file URL names no sandbox, and while the database is down only the hosts know which there are. */
  async signerOf(url: string, method: string, isWanted: () => boolean): Promise<string | undefined> {
    try {
      return await this.#options.signers.find(url, method, isWanted);
    } catch (error) {
      if (!(error instanceof DatabaseOutage)) throw error;
    }
    const { found, silent } = await this.#askAllHosts('findSigner', { url, method });
    if (!found && silent) throw hostUnreachable(silent);
    return found?.id;
  }

  async #after({ facts }: Sandbox, update: Promise<SandboxStatus>): Promise<Location> {
    try {
      return await this.#locationOf({ facts, status: await update });
    } catch (error) {
      const failure = failureOf(error);
      if (isKind(failure, 'not-found')) return undefined;
      throw failure;
    }
  }

  async #locationOf(sandbox: Sandbox): Promise<Location> {
    const { fleet, routes } = this.#options;
    const { facts, status } = sandbox;
    if (status.state === 'ended') return undefined;
    if (status.state === 'paused' || status.state === 'suspended') return { dormant: sandbox };
    routes.set(facts.id, status.host);
    const host = await fleet.find(status.host);
    if (!host && facts.checkpoints) throw new Recovering(facts.id);
    return host && { id: facts.id, host, recovers: facts.checkpoints };
  }

  /** Ends at the first host that says yes, since only one can. */
  async #askAllHosts<M extends 'findSandbox' | 'findSigner'>(
    method: M,
    request: RpcRequest<M>,
  ): Promise<{ found?: Located; silent?: string }> {
    const { fleet, routes } = this.#options;
    const first = Promise.withResolvers<{ found: Located }>();
    const answers = fleet.callEach(await fleet.live(), async (host) => {
      const sandbox = await fleet.channel.call(host, method, request);
      if (!sandbox) return null;
      routes.set(sandbox.id, host.name);
      first.resolve({ found: { id: sandbox.id, host } });
      return sandbox;
    });
    const none = answers.then((all) => ({ silent: all.find(({ answer }) => answer === undefined)?.host.name }));
    return Promise.race([first.promise, none]);
  }
}
