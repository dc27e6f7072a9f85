import { describe, expect, it } from 'vitest';
import { chooseDiskExport } from '../../src/host/layers/disk-export.ts';

const ABLE = { kernelRelease: '6.8.0-45-generic', hasControlDevice: true, isIoUringDisabled: false };

describe('the disk export', () => {
  it.each(['6.8.0-45-generic', '6.12.9+deb12-amd64', '7.0-rc1'])('is ublk on Linux %s', (kernelRelease) => {
    expect(chooseDiskExport('auto', { ...ABLE, kernelRelease }).name).toBe('ublk');
    expect(chooseDiskExport('ublk', { ...ABLE, kernelRelease }).name).toBe('ublk');
    expect(chooseDiskExport('fuse', { ...ABLE, kernelRelease }).name).toBe('fuse');
  });

  it.each([
    [{ kernelRelease: '6.7.12' }, /6\.8 or later/],
    [{ kernelRelease: '5.15.0' }, /6\.8 or later/],
    [{ hasControlDevice: false }, /modprobe ublk_drv/],
    [{ isIoUringDisabled: true }, /io_uring_disabled/],
  ])('is FUSE with a remedy on a host with %o, where ublk cannot be demanded', (lack, remedy) => {
    const choice = chooseDiskExport('auto', { ...ABLE, ...lack });
    expect(choice.name).toBe('fuse');
    expect(choice.remedy).toMatch(remedy);
    expect(() => chooseDiskExport('ublk', { ...ABLE, ...lack })).toThrow(remedy);
  });
});
