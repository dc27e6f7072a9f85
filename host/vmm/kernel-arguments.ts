/** What the guest's kernel is told under every VMM. */
export const KERNEL_ARGUMENTS = [
  'console=ttyS0',
  // Each character on the console leaves the guest, so it carries only errors.
  'quiet',
  // A panic reboots at once, and a reboot ends the VMM.
  'panic=-1',
  // A page that was reported free comes back with old content, so the guest must not take it to be zero.
  'init_on_free=0',
  // Commands' cgroups only count kills for memory, which needs no costlier accounting.
  'cgroup.memory=nokmem,nosocket',
  // Skip probes and self-tests of what is not there.
  'i8042.noaux',
  'i8042.nomux',
  'i8042.dumbkbd',
  'swiotlb=noforce',
  'cryptomgr.notests',
] as const;
