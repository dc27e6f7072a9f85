// Proves that a VMM can run guests on this host.
import { join } from 'node:path';
import type { VmmName } from '../../domain/machine.ts';
import { isAlive } from '../../util/process.ts';
import { type BaseDiskOptions, saveBaseDisk } from '../snapshots/base.ts';
import { readVmmRecord } from '../vmm/folder.ts';
import type { Launcher } from './launcher.ts';
import type { Ledger } from './ledger.ts';

/** A failed probe stops the start, so a slow host gets time. */
const PROBE_TIMEOUT_MS = 120_000;

/** `directory` holds the machines' folders. */
export function runsMachineOn(vmm: VmmName, ledger: Ledger, directory: string): boolean {
  const records = ledger.all().map(({ machine }) => machine && readVmmRecord(join(directory, machine.name)));
  return records.some((record) => record?.vmm.name === vmm && isAlive(record.process));
}

/** Boots a guest until its agent answers, and ends it. */
export async function bootProbe(launcher: Launcher, disk: BaseDiskOptions): Promise<void> {
  await saveBaseDisk(disk, 'probe', { cpuCount: 1, memoryMiB: 256 });
  const manifest = await disk.snapshots.load('probe');
  const signal = AbortSignal.timeout(PROBE_TIMEOUT_MS);
  const guest = await launcher.launch(manifest, signal);
  await launcher.run(guest, 'probe', signal).finally(() => launcher.destroy(guest));
}
