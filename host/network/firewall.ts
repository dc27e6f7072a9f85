import type { Logger } from 'pino';
import { messageOf } from '../../util/errors.ts';
import { Forwarding } from './forwarding.ts';
import { addAcceptRules, iptablesBackends, removeAcceptRules } from './iptables.ts';
import { type Spawner, type Run, runDirectly } from '../spawner.ts';
import { findObstacles } from './obstacles.ts';
import type { NetworkNames, NetworkPlan } from './plan.ts';
import { hostRules, type RelayPorts } from './rules.ts';

export interface FirewallOptions {
  plan: NetworkPlan;
  ports: RelayPorts;
  spawner: Spawner;
  logger: Logger;
}

/** The home's table as the kernel has it. Undefined if it is gone or has been emptied. */
export async function listTable(run: Run, { table }: NetworkNames): Promise<string | undefined> {
  const listing = await run('nft', ['list', 'table', 'inet', table]).catch(() => '');
  return listing.includes('masquerade') ? listing : undefined;
}

/** What a home adds to the host's firewall and routing. Other software rewrites both, so it is checked again and again. */
export class Firewall {
  readonly #options: FirewallOptions;
  readonly #forwarding: Forwarding;
  readonly #run: Run;
  #loaded: { rules: string; listing: string } | undefined;
  #lastIptablesFailure = '';

  constructor(options: FirewallOptions) {
    this.#options = options;
    this.#forwarding = new Forwarding(options.plan);
    this.#run = (program, args, input = '') => options.spawner.run({ program, args, input });
  }

  /** The next `ensure` sends guests' connections for volumes there. */
  setVolumePort(port: number): void {
    this.#options.ports.volumes = port;
  }

  /** Puts in place whatever is missing or has been changed. One call at a time. */
  async ensure(): Promise<void> {
    const { plan, ports, logger } = this.#options;
    const uplinks = await this.#forwarding.restrict(this.#run);
    const hasLoaded = await this.#ensureTable(hostRules(plan, ports, uplinks));
    await this.#forwarding.enable();
    await this.#changeIptables(this.#run, addAcceptRules);
    if (!hasLoaded) return;
    // What flushed the table has often brought rules of its own.
    const obstacles = await findObstacles(this.#run, plan.linkPrefix).catch((error: unknown) => [
      `Could not check whether other firewalls block guests: ${messageOf(error)}`,
    ]);
    for (const obstacle of obstacles) logger.warn(obstacle);
  }

  /** Works after `spawner` has been closed. */
  async remove(): Promise<void> {
    const { table } = this.#options.plan;
    await this.#changeIptables(runDirectly, removeAcceptRules);
    await this.#forwarding.remove(runDirectly);
    await runDirectly('nft', ['-f', '-'], `table inet ${table}\ndelete table inet ${table}\n`);
  }

  /** Says whether it had to load the table. */
  async #ensureTable(rules: string): Promise<boolean> {
    const { plan, logger } = this.#options;
    const isIntact = this.#loaded && this.#loaded.listing === (await listTable(this.#run, plan));
    if (isIntact && this.#loaded?.rules === rules) return false;
    await this.#run('nft', ['-f', '-'], rules);
    const listing = await listTable(this.#run, plan);
    if (!listing) throw new Error(`the table ${plan.table} was removed as soon as it was loaded`);
    if (isIntact === false) logger.warn(`The nftables table ${plan.table} was flushed or changed, and is restored.`);
    this.#loaded = { rules, listing };
    return true;
  }

  /** These rules isolate nothing, so a failure is only a warning. */
  async #changeIptables(run: Run, change: typeof addAcceptRules): Promise<void> {
    const { plan, logger } = this.#options;
    const failures: string[] = [];
    for (const backend of await iptablesBackends(run)) {
      await change(run, backend, plan.linkPrefix).catch((error: unknown) => failures.push(messageOf(error)));
    }
    const failure = failures.join('; ');
    if (failure && failure !== this.#lastIptablesFailure) logger.warn(`Could not change iptables' rules: ${failure}`);
    this.#lastIptablesFailure = failure;
  }
}
