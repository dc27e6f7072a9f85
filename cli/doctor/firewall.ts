import { join } from 'node:path';
import { listTable } from '../../host/network/firewall.ts';
import { forwardsForAll } from '../../host/network/forwarding.ts';
import { acceptRules, iptablesBackends } from '../../host/network/iptables.ts';
import { runDirectly } from '../../host/spawner.ts';
import { findObstacles } from '../../host/network/obstacles.ts';
import { type NetworkNames, networkNames } from '../../host/network/plan.ts';
import { claimedRange } from '../../host/network/range.ts';
import { findProgram } from '../../host/setup/programs.ts';
import { type Finding, ok, warning } from './finding.ts';

const REMEDY = 'a running server restores that within seconds or logs why it cannot, and so does a start';

async function missingRules(names: NetworkNames): Promise<string[]> {
  const missing: string[] = [];
  if (!(await listTable(runDirectly, names))) {
    missing.push(`The nftables table ${names.table} is gone, so guests reach nothing; ${REMEDY}.`);
  }
  for (const backend of await iptablesBackends(runDirectly)) {
    const rules = await acceptRules(runDirectly, backend, names.linkPrefix).catch(() => undefined);
    if (rules?.missing.length) missing.push(`${backend.program} lacks the rules for guests' links; ${REMEDY}.`);
  }
  return missing;
}

export async function firewallFindings(home: string): Promise<Finding[]> {
  if (!findProgram('nft') || process.getuid?.() !== 0) return [];
  const directory = join(home, 'host/network');
  const names = networkNames(directory);
  const faults = [
    ...((await claimedRange(directory)) ? await missingRules(names) : []),
    ...(await findObstacles(runDirectly, names.linkPrefix)),
  ];
  if (faults.length > 0) return faults.map(warning);
  const forwarding = (await forwardsForAll()) ? ' The host forwards for all: net.ipv4.ip_forward is 1.' : '';
  return [ok(`No other firewall blocks guests.${forwarding}`)];
}
