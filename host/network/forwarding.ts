// Forwarding for guests alone. The kernel forwards what arrives on an interface whose own setting is on, so answers to
// guests need it on the host's uplinks. A routing rule for each uplink, which no flush of the firewall touches, drops
// whatever else would be forwarded. `ip_forward` is never written, so it shows what the host's owner wants.
import { readdir, readFile, writeFile } from 'node:fs/promises';
import { z } from 'zod';
import { formatRange } from '../../util/address-range.ts';
import { unlessMissing } from '../../util/errors.ts';
import type { Run } from '../spawner.ts';
import type { NetworkPlan } from './plan.ts';

const SETTINGS = '/proc/sys/net/ipv4/conf';

/** Each home has a rule that lets answers through to its range, and each uplink one for the host's own addresses. */
const PASS_PRIORITY = 174;
/** The homes of a machine share these rules. Each is also the record that its interface did not forward before. */
const UPLINK_PRIORITY = 175;

const Rules = z.array(
  z.object({
    priority: z.int(),
    iif: z.string().optional(),
    dst: z.string().optional(),
    dstlen: z.int().optional(),
    table: z.string().optional(),
    action: z.string().optional(),
  }),
);
const KernelRoutes = z.array(z.object({ dev: z.string() }));

/** Undefined for an interface that has gone. */
const settingOf = async (name: string): Promise<string | undefined> =>
  (await unlessMissing(readFile(`${SETTINGS}/${name}/forwarding`, 'utf8')))?.trim();

const setForwarding = (name: string, value: '0' | '1'): Promise<void> =>
  unlessMissing(writeFile(`${SETTINGS}/${name}/forwarding`, value));

export const forwardFrom = (name: string): Promise<void> => setForwarding(name, '1');

export const forwardsForAll = async (): Promise<boolean> => (await settingOf('all')) === '1';

/** Those with an address, which guests' links lack. A name that could not stand in a rule is left alone. */
async function addressedInterfaces(run: Run): Promise<string[]> {
  const routes = KernelRoutes.parse(JSON.parse(await run('ip', ['-4', '-json', 'route', 'show', 'table', 'local'])));
  return [...new Set(routes.map(({ dev }) => dev))].filter((name) => name !== 'lo' && /^[\w.@+=-]+$/.test(name));
}

interface ListedRules {
  ranges: string[];
  /** The interfaces that have a `localRule`. */
  locals: string[];
  uplinks: string[];
}

async function listRules(run: Run): Promise<ListedRules> {
  const rules = Rules.parse(JSON.parse(await run('ip', ['-4', '-json', 'rule', 'show'])));
  return {
    ranges: rules.flatMap(({ priority, dst, dstlen }) => (priority === PASS_PRIORITY && dst ? `${dst}/${dstlen}` : [])),
    locals: rules.flatMap(({ priority, iif, table }) =>
      priority === PASS_PRIORITY && table === 'local' && iif ? iif : [],
    ),
    uplinks: rules.flatMap(({ priority, iif, action }) =>
      priority === UPLINK_PRIORITY && action === 'blackhole' && iif ? iif : [],
    ),
  };
}

/** systemd-networkd removes the rules that it does not know, unless they say that they are the kernel's. */
const changeRule = (run: Run, verb: 'add' | 'delete', rule: string): Promise<string> =>
  run('ip', ['-4', 'rule', verb, ...rule.split(' '), 'protocol', 'kernel']);

const rangeRule = (range: string): string => `priority ${PASS_PRIORITY} to ${range} lookup main`;
/** The kernel's own rule for that table comes first by default, but a host with VRFs moves it behind the blackhole. */
const localRule = (name: string): string => `priority ${PASS_PRIORITY} iif ${name} lookup local`;
const uplinkRule = (name: string): string => `priority ${UPLINK_PRIORITY} iif ${name} blackhole`;

/** In an order that never leaves a blackhole without its `localRule`. */
async function setUplinkRules(run: Run, { locals, uplinks }: ListedRules, wanted: string[]): Promise<void> {
  for (const name of wanted) if (!locals.includes(name)) await changeRule(run, 'add', localRule(name));
  for (const name of wanted) if (!uplinks.includes(name)) await changeRule(run, 'add', uplinkRule(name));
  for (const name of uplinks) if (!wanted.includes(name)) await changeRule(run, 'delete', uplinkRule(name));
  for (const name of locals) if (!wanted.includes(name)) await changeRule(run, 'delete', localRule(name));
}

export class Forwarding {
  readonly #plan: NetworkPlan;
  /** Remembered as well, in case their rules are removed. */
  #uplinks: string[] = [];
  /** The uplinks as `enable` last saw them. */
  #enabled = '';

  constructor(plan: NetworkPlan) {
    this.#plan = plan;
  }

  /** Gives each uplink its rules, and returns them. There are none while the host forwards for all. */
  async restrict(run: Run): Promise<string[]> {
    const rules = await listRules(run);
    const range = formatRange(this.#plan.range);
    if (!rules.ranges.includes(range)) await changeRule(run, 'add', rangeRule(range));
    const uplinks: string[] = [];
    if (!(await forwardsForAll())) {
      const known = [...rules.uplinks, ...this.#uplinks];
      for (const name of new Set([...known, ...(await addressedInterfaces(run))])) {
        const setting = await settingOf(name);
        if (setting === '0' || (setting === '1' && known.includes(name))) uplinks.push(name);
      }
    }
    this.#uplinks = uplinks.sort();
    await setUplinkRules(run, rules, uplinks);
    return uplinks;
  }

  /** Turns forwarding on for the uplinks that `restrict` last gave. */
  async enable(): Promise<void> {
    const settings = await Promise.all(this.#uplinks.map(settingOf));
    // An uplink that is new and already on may have been turned on by another home.
    if (!settings.includes('0') && this.#enabled === this.#uplinks.join()) return;
    // Turning `ip_forward` off turns every interface's setting off, so the guests' links need theirs again too.
    const links = (await readdir(SETTINGS)).filter((name) => name.startsWith(this.#plan.linkPrefix));
    for (const name of [...links, ...this.#uplinks]) await forwardFrom(name);
    this.#enabled = this.#uplinks.join();
  }

  /** The last home to go turns the uplinks' forwarding off again. */
  async remove(run: Run): Promise<void> {
    const rules = await listRules(run);
    const { ranges, uplinks } = rules;
    const range = formatRange(this.#plan.range);
    if (ranges.includes(range)) await changeRule(run, 'delete', rangeRule(range));
    if (ranges.some((other) => other !== range)) return;
    if (!(await forwardsForAll())) for (const name of [...uplinks, ...this.#uplinks]) await setForwarding(name, '0');
    await setUplinkRules(run, rules, []);
  }
}
