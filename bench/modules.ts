// What the disk of modules and the agent's own network cost a guest that uses neither.
import { join } from 'node:path';
import { MachineRig, MIB } from '../test/support/machines.ts';
import { RELEASE_MISSING, releaseProgram } from '../test/support/release.ts';
import { setupOptions } from '../test/support/toolchain.ts';
import { interleave, quiet } from './timing.ts';

async function releaseInitramfs() {
  const { ensureBootFiles } = await import(join(await releaseProgram(), '../../src/setup/boot.ts'));
  return (await ensureBootFiles(setupOptions)).initramfs;
}

async function measure(rig, rounds) {
  const sides = [
    { shape: {}, driver: rig.driver, usedMiB: [], snapshots: [] },
    {
      shape: { withoutModules: true },
      driver: await rig.newDriver({ initramfs: await releaseInitramfs() }),
      usedMiB: [],
      snapshots: [],
    },
  ];
  const boot = (side) => async (time) => {
    const guest = await time(() => rig.boot(side.shape, side));
    const { memUsed, memCache } = await guest.agent.metrics();
    side.usedMiB.push((memUsed + memCache) / MIB);
    // As a template's, which is saved once the boot's own work is over.
    await guest.agent.sync();
    await quiet();
    side.snapshots.push(await rig.snapshot(guest));
    await rig.end(guest);
  };
  // Snapshots of equal boots differ by more than the effect, so all of them take turns.
  const restore =
    ({ snapshots }) =>
    async (time) => {
      snapshots.push(snapshots.shift());
      await rig.end(await rig.restore(snapshots[0]));
      await rig.end(await time(() => rig.restore(snapshots[0])));
    };
  return [
    { name: 'modules-boot', ...(await interleave({ rounds }, ...sides.map(boot))) },
    { name: 'modules-restore', ...(await interleave({ rounds: 3 * rounds }, ...sides.map(restore))) },
    { name: 'modules-memory', unit: 'MiB', ours: sides[0].usedMiB, baseline: sides[1].usedMiB },
  ];
}

export const MODULES_ROW = {
  name: 'modules',
  atMost: 1.05,
  ownServers: true,
  async run(_rig, rounds = 10) {
    if (RELEASE_MISSING) return console.error(`Skipped modules, which ${RELEASE_MISSING}.`) ?? [];
    const rig = await MachineRig.start();
    return measure(rig, rounds).finally(() => rig.stop());
  },
};
