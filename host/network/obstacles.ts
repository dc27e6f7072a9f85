// Finds what in other firewalls blocks guests. Any table can drop a packet, whatever aenv's own says.
import { z } from 'zod';
import { acceptRules, hasLegacyRules, IPTABLES_CHAINS, iptablesBackends } from './iptables.ts';
import type { Run } from '../spawner.ts';
import { LINK_STEM } from './plan.ts';

const Place = z.object({ family: z.string(), table: z.string() });
const Chain = Place.extend({ name: z.string(), hook: z.string().optional(), policy: z.string().optional() });
/** nft prints as text what it has no JSON for. */
const Statement = z.record(z.string(), z.unknown()).catch({});
const Rule = Place.extend({ chain: z.string(), expr: z.array(Statement) });
const Ruleset = z.object({ nftables: z.array(z.object({ chain: Chain.optional(), rule: Rule.optional() })) });

const Key = z.object({ key: z.string() });
const Match = z.object({
  op: z.string(),
  left: z.object({ meta: Key.optional(), ct: Key.optional() }),
  right: z.union([z.string().transform((one) => [one]), z.array(z.string()), z.object({ set: z.array(z.string()) })]),
});
const Jump = z.object({ target: z.string() });
const StateMap = z.object({
  key: z.object({ ct: z.object({ key: z.literal('state') }) }),
  data: z.object({ set: z.array(z.tuple([z.string(), Statement])) }),
});
const XtReject = z.object({ name: z.literal('REJECT') });

type Rule = z.infer<typeof Rule>;
type Statement = z.infer<typeof Statement>;

/** What is known of a packet. */
interface Packet {
  hook: string;
  /** The side on which it has a guest's link. */
  side: 'iifname' | 'oifname';
  state: string;
}

/** A connection to the outside and its answer, a DNS query, and a connection to an agent. */
const PACKETS: Packet[] = [
  { hook: 'forward', side: 'iifname', state: 'new' },
  { hook: 'forward', side: 'oifname', state: 'established' },
  { hook: 'input', side: 'iifname', state: 'new' },
  { hook: 'output', side: 'oifname', state: 'new' },
];

function surelyMatches(match: unknown, { side, state }: Packet, link: string): boolean {
  const { data } = Match.safeParse(match);
  if (!data) return false;
  const values = Array.isArray(data.right) ? data.right : data.right.set;
  const isLink = (name: string): boolean => name.endsWith('*') && link.startsWith(name.slice(0, -1));
  if (data.left.meta?.key === side) return values.some(isLink) !== (data.op === '!=');
  return data.left.ct?.key === 'state' && values.includes(state) !== (data.op === '!=');
}

/** A rule's last statement, if the rule holds for all such packets. One that asks for a port or an address does not. */
function verdictOf({ expr }: Rule, packet: Packet, link: string): Statement | undefined {
  const holds = (each: Statement): boolean =>
    'counter' in each || 'log' in each || surelyMatches(each.match, packet, link);
  const last = expr.at(-1);
  if (!last || !expr.slice(0, -1).every(holds)) return undefined;
  return StateMap.safeParse(last.vmap).data?.data.set.find(([state]) => state === packet.state)?.[1] ?? last;
}

/** Undefined if the packet leaves the chain unjudged. The kernel allows no loops. */
function follow(rules: Rule[], chain: string, packet: Packet, link: string): 'accept' | 'drop' | undefined {
  for (const rule of rules.filter((each) => each.chain === chain)) {
    const verdict = verdictOf(rule, packet, link) ?? {};
    if ('accept' in verdict) return 'accept';
    if ('drop' in verdict || 'reject' in verdict || XtReject.safeParse(verdict.xt).success) return 'drop';
    const target = Jump.safeParse(verdict.jump ?? verdict.goto).data?.target;
    const outcome = target === undefined ? undefined : follow(rules, target, packet, link);
    if (outcome || 'goto' in verdict || 'return' in verdict) return outcome;
  }
  return undefined;
}

function describe({ family, table, name }: z.infer<typeof Chain>, blocked: Packet[]): string {
  if (table === 'firewalld') {
    const remedy = `firewall-cmd --permanent --zone=trusted --add-interface=${LINK_STEM}+ && firewall-cmd --reload`;
    return `firewalld blocks guests' traffic; run \`${remedy}\`.`;
  }
  const rules = blocked.map(({ side }) => `insert rule ${family} ${table} ${name} ${side} "${LINK_STEM}*" accept`);
  return `The chain ${name} of the nftables table ${family} ${table} blocks guests' traffic; run \`nft '${rules.join('; ')}'\`, and add the same to the file that the chain comes from.`;
}

/** A sentence for each, with its remedy. The chains in which a server puts its own rules through iptables are none. */
export async function findObstacles(run: Run, linkPrefix: string): Promise<string[]> {
  const obstacles = new Set<string>();
  const willBeOpened: string[] = [];
  const backends = await iptablesBackends(run);
  for (const backend of backends) {
    // It fails on a table of that name that was written with nft, which is then judged like any other.
    const rules = await acceptRules(run, backend, linkPrefix).catch(() => undefined);
    if (backend.kind !== 'nft' || !rules) continue;
    willBeOpened.push(...IPTABLES_CHAINS.filter((chain) => rules.missing.some((rule) => rule.startsWith(chain))));
  }
  if ((await hasLegacyRules()) && !backends.some(({ kind }) => kind === 'legacy')) {
    obstacles.add("The host has legacy iptables rules, which may block guests' traffic; install iptables-legacy.");
  }

  const { nftables } = Ruleset.parse(JSON.parse(await run('nft', ['--json', '--terse', 'list', 'ruleset'])));
  for (const chain of nftables.flatMap((entry) => entry.chain ?? [])) {
    const { family, table, name, hook, policy } = chain;
    if (!hook || !['ip', 'inet'].includes(family) || table.startsWith('aenv_')) continue;
    if (family === 'ip' && table === 'filter' && willBeOpened.includes(name)) continue;
    const rules = nftables.flatMap(({ rule }) => (rule?.family === family && rule.table === table ? rule : []));
    const blocked = PACKETS.filter(
      (packet) => packet.hook === hook && (follow(rules, name, packet, linkPrefix) ?? policy) === 'drop',
    );
    if (blocked.length > 0) obstacles.add(describe(chain, blocked));
  }
  return [...obstacles];
}
