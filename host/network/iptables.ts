// Docker and ufw drop guests' traffic in iptables' chains, which no other table can overrule. These rules pass the
// traffic of one home's links on to that home's own table, which still judges it.
import { readFile } from 'node:fs/promises';
import type { Run } from '../spawner.ts';

/** The directions in which each chain sees a guest's link. */
const CHAINS = { INPUT: ['-i'], FORWARD: ['-i', '-o'], OUTPUT: ['-o'] };
const WAIT_FOR_LOCK = ['-w', '2'];

export const IPTABLES_CHAINS = Object.keys(CHAINS);

export interface Backend {
  kind: 'nft' | 'legacy';
  program: string;
}

export async function hasLegacyRules(): Promise<boolean> {
  const tables = await readFile('/proc/self/net/ip_tables_names', 'utf8').catch(() => '');
  return tables.split('\n').includes('filter');
}

/** A host can have rules in both. The legacy program is left out until it has a table, since running it makes one. */
export async function iptablesBackends(run: Run): Promise<Backend[]> {
  const backends: Backend[] = [];
  for (const kind of (await hasLegacyRules()) ? (['nft', 'legacy'] as const) : (['nft'] as const)) {
    for (const program of [`iptables-${kind}`, 'iptables']) {
      const version = await run(program, ['--version']).catch(() => undefined);
      if (version?.includes('nf_tables') !== (kind === 'nft')) continue;
      backends.push({ kind, program });
      break;
    }
  }
  return backends;
}

/** The rules that are there, and those that are not although their chain may drop something. */
export async function acceptRules(
  run: Run,
  { program }: Backend,
  linkPrefix: string,
): Promise<{ present: string[]; missing: string[] }> {
  const present: string[] = [];
  const missing: string[] = [];
  for (const [chain, directions] of Object.entries(CHAINS)) {
    const lines = (await run(program, [...WAIT_FOR_LOCK, '-S', chain])).split('\n');
    const mayDrop = lines.some((line) => line === `-P ${chain} DROP` || line.startsWith('-A '));
    for (const direction of directions) {
      const rule = `${chain} ${direction} ${linkPrefix}+ -j ACCEPT`;
      const copies = lines.filter((line) => line === `-A ${rule}`);
      present.push(...copies.map(() => rule));
      if (mayDrop && copies.length === 0) missing.push(rule);
    }
  }
  return { present, missing };
}

export async function addAcceptRules(run: Run, backend: Backend, linkPrefix: string): Promise<void> {
  const { missing } = await acceptRules(run, backend, linkPrefix);
  for (const rule of missing) await run(backend.program, [...WAIT_FOR_LOCK, '-I', ...rule.split(' ')]);
}

export async function removeAcceptRules(run: Run, backend: Backend, linkPrefix: string): Promise<void> {
  const { present } = await acceptRules(run, backend, linkPrefix);
  for (const rule of present) await run(backend.program, [...WAIT_FOR_LOCK, '-D', ...rule.split(' ')]);
}
