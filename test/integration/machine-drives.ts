// What every driver promises of attached drives. Each is a copy of `base`, on a disk of a size of its own.
import { stat } from 'node:fs/promises';
import { expect, test } from 'vitest';
import { MAX_DRIVES } from '../../domain/drives.ts';
import { MIB } from '../support/machines.ts';
import { times } from '../support/size.ts';

/** With one more, a machine has PCI. */
const MOST_ON_MMIO = process.env.AENV_VMM === 'firecracker' ? 13 : 19;
const SLOW = { tags: ['full'] };

export function driveTests(rigOf) {
  async function bootWith(count, shape) {
    const { layerId, diskMiB } = rigOf().tools.base;
    const drives = times(count, (at) => ({
      layers: [{ id: layerId }],
      bytes: (diskMiB + 1 + at) * MIB,
      readOnly: at !== 0 && at !== count - 1,
    }));
    const guest = await rigOf().boot({ memoryMiB: 256, drives, ...shape });
    const disks = await guest.sh(
      'cd /sys/block; for disk in vd[c-z]; do read size < $disk/size; read ro < $disk/ro; echo $size $ro; done',
    );
    expect(disks.split('\n')).toEqual(drives.map(({ bytes, readOnly }) => `${bytes / 512} ${Number(readOnly)}`));
    await guest.agent.mountDrive({ drive: 0, path: '/first' });
    await guest.agent.mountDrive({ drive: 1, path: '/shared', subPath: 'etc' });
    await guest.agent.mountDrive({ drive: count - 1, path: '/last', subPath: 'tmp' });
    await guest.sh('echo first > /first/note; echo last > /last/note; sync');
    return guest;
  }

  /** Past the guest's cache. */
  async function expectNotes(guest, notes = 'first\nlast') {
    const script = 'for path in /first/note /last/note; do dd if=$path iflag=direct status=none; done';
    expect(await guest.sh(`dd if=/shared/passwd iflag=direct status=none | cmp - /etc/passwd; ${script}`)).toBe(notes);
  }

  test('keep their order without a disk of modules, and each clone writes its own', async () => {
    const rig = rigOf();
    const guest = await bootWith(3, { withoutModules: true });
    await expect(guest.sh('touch /shared/new')).rejects.toThrow('Read-only file system');
    await expect(guest.sh('blockdev --setrw /dev/vdd; echo x | dd of=/dev/vdd conv=fsync')).rejects.toThrow('dd:');
    const snapshot = await rig.snapshot(guest, { stayPaused: true });
    const [one, other] = [await rig.restore(snapshot), await rig.restore(snapshot, { spare: true })];
    await one.sh('echo changed > /last/note; sync');
    await expectNotes(one, 'first\nchanged');
    await expectNotes(other);
  });

  test.for([MOST_ON_MMIO, MAX_DRIVES])('can be %i, also in a spare', SLOW, async (count) => {
    const rig = rigOf();
    const guest = await bootWith(count);
    expect((await guest.sh('readlink -f /sys/block/vda')).includes('/pci')).toBe(count > MOST_ON_MMIO);
    await guest.sh('modprobe dummy; test -d /sys/class/net/eth0');
    await expectNotes(await rig.restore(await rig.snapshot(guest, { stayPaused: true }), { spare: true }));
  });

  test('are flushed by a freeze even when covered, and drop deleted files at a trim', SLOW, async () => {
    const rig = rigOf();
    const guest = await bootWith(3);
    await guest.sh('mount -o remount,nodiscard /first; yes | head -c 12M > /first/deleted; sync; rm /first/deleted');
    await guest.sh('echo late > /last/note; mount -t tmpfs cover /last');
    await rig.blocks.trimDisk(`${guest.name}.0`, () => guest.agent.freeSpace(undefined, 0));
    await guest.agent.freeze();
    const { disk, drives } = await rig.snapshot(guest);
    await guest.agent.thaw();
    await guest.sh('echo thawed > /first/note; umount /last; echo thawed > /last/note');
    const { blocks } = await stat(rig.blocks.layerPath(drives[0].layers.at(-1).id));
    expect(blocks * 512).toBeLessThan(4 * MIB);

    const booted = await rig.boot({ memoryMiB: 256, disk, drives });
    await booted.agent.mountDrive({ drive: 2, path: '/last', subPath: 'tmp' });
    expect(await booted.sh('cat /last/note')).toBe('late');
  });
}
