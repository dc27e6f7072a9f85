import { Resolver } from 'node:dns/promises';
import { isIPv4 } from 'node:net';

/** Looks up IPv4 addresses in DNS alone, so that the machine's own /etc/hosts names nothing to a user. */
export class Addresses {
  readonly #resolver = new Resolver({ timeout: 2_000, tries: 2 });

  /** Without `servers` it asks the machine's. */
  constructor(servers?: string[]) {
    if (servers) this.#resolver.setServers(servers);
  }

  /** An address stands for itself. None if the look-up fails. */
  async of(host: string): Promise<string[]> {
    return isIPv4(host) ? [host] : this.#resolver.resolve4(host).catch(() => []);
  }

  /** Fails the look-ups that are under way. */
  cancel(): void {
    this.#resolver.cancel();
  }
}
