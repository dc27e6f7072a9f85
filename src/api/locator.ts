import { AenvError } from '../domain/errors.ts';
import { HostedSandbox, type HostRecord } from '../domain/host.ts';
import { SingleFlight } from '../domain/single-flight.ts';
import { hostUnreachable } from '../fleet/channel.ts';
import type { Fleet } from '../fleet/index.ts';
import { failureOf } from '../temporal/failures.ts';
import type { Routes } from './routes-cache.ts';
import type { Sandboxes } from './sandboxes.ts';

export interface Located {
  id: string;
  host: HostRecord;
}

export interface LocatorOptions {
  fleet: Fleet;
  routes: Routes;
  sandboxes: Sandboxes;
}

/** Finds the host that runs a sandbox. While it does run, that needs no Temporal. */
export class Locator {
  readonly #options: LocatorOptions;
  readonly #searches = new SingleFlight<Located | undefined>();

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

  /** Waits for a sandbox that is on its way to a host, and wakes one that is suspended. Undefined: it does not run. */
  locate(id: string): Promise<Located | undefined> {
    return this.#searches.run(id, async () => {
      const { fleet, sandboxes } = this.#options;
      const { found, silent } = await this.#search(`/sandboxes/${id}`);
      if (found) return found;
      let name: string | undefined;
      try {
        name = await sandboxes.awake(id);
      } catch (error) {
        const failure = failureOf(error);
        if (failure instanceof AenvError && failure.kind === 'not-found') return undefined;
        // "Not running" would make the client give the sandbox up.
        throw silent ? hostUnreachable(silent) : failure;
      }
      const host = name === undefined ? undefined : await fleet.find(name);
      return host && { id, host };
    });
  }

  /** A signed file URL names no sandbox, so the hosts try their sandboxes' tokens on it. */
  async signerOf(url: string, method: string): Promise<string | undefined> {
    const { found, silent } = await this.#search(`/signer?${new URLSearchParams({ url, method }).toString()}`);
    if (!found && silent) throw hostUnreachable(silent);
    return found?.id;
  }

  /** Ends at the first host that says yes, since only one can. */
  async #search(path: string): Promise<{ found?: Located; silent?: string }> {
    const { fleet, routes } = this.#options;
    const first = Promise.withResolvers<{ found: Located }>();
    const answers = fleet.askEach(await fleet.live(), async (host) => {
      const sandbox = await fleet.channel.ask(host, path, HostedSandbox.nullable());
      if (!sandbox) return null;
      routes.set(sandbox.id, host.name);
      first.resolve({ found: { id: sandbox.id, host } });
      return sandbox;
    });
    const none = answers.then((all) => ({ silent: all.find(({ answer }) => answer === undefined)?.host.name }));
    return Promise.race([first.promise, none]);
  }
}
