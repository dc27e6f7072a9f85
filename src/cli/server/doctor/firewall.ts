import { execa } from 'execa';
import { z } from 'zod';
import { findProgram } from '../../../setup/programs.ts';
import { type Finding, ok, warning } from './finding.ts';

const Chain = z.object({
  family: z.string(),
  table: z.string(),
  name: z.string(),
  hook: z.string().optional(),
  policy: z.string().optional(),
});
const Chains = z.object({ nftables: z.array(z.object({ chain: Chain.optional() })) });

const nft = async (...args: string[]): Promise<string> => (await execa('nft', args)).stdout;

/** Docker and ufw drop what is forwarded, which no table of ours can overrule. Only nftables' rules are seen. */
export async function firewallFindings(): Promise<Finding[]> {
  if (!findProgram('nft') || process.getuid?.() !== 0) return [];
  const chains = Chains.parse(JSON.parse(await nft('--json', 'list', 'chains'))).nftables.flatMap(
    ({ chain }) => chain ?? [],
  );
  const findings: Finding[] = [];
  for (const { family, table, name, hook, policy } of chains) {
    if (hook !== 'forward' || policy !== 'drop' || !['ip', 'inet'].includes(family) || table.startsWith('aenv'))
      continue;
    if (/"aenv.*accept/.test(await nft('list', 'chain', family, table, name))) continue;
    const remedy =
      "accept the interfaces aenv* there, as with `iptables -I FORWARD -i 'aenv+' -j ACCEPT` and the same with -o";
    findings.push(
      warning(
        `The chain ${name} of ${family} ${table} drops what is forwarded, so guests may reach nothing; ${remedy}.`,
      ),
    );
  }
  return findings.length > 0 ? findings : [ok("No other table's policy drops guests' traffic.")];
}
