import { expect, test } from 'vitest';
import { blockNodes } from '../../host/vmm/qemu-files.ts';

// QEMU's `file` driver refuses a block device, and its `host_device` driver a file.
test.each([
  ['a ublk device', '/proc/7/root/var/lib/aenv/host/blockd/ublk/3', 'host_device'],
  ['a FUSE file', '/proc/7/root/var/lib/aenv/host/blockd/mnt/3', 'file'],
])('QEMU opens a disk or a drive that is %s with the driver for that', (_, path, driver) => {
  const [disk, , drive] = blockNodes({ diskPath: path, drives: [{ path, readOnly: false }] });
  expect([disk.file.driver, drive.file.driver]).toEqual([driver, driver]);
});
