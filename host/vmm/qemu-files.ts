// How QEMU is told of a machine's files, on its command line or through its monitor.
import { MIB } from '../../domain/manifest.ts';
import { FILES } from './folder.ts';

export const INCOMING = `unix:${FILES.incomingSocket}`;

/** The guest has its own cache, so a block device is used without the host's. */
const BLOCK_DEVICE = { driver: 'host_device', cache: { direct: true } };

/** Goes by the path, since a look at an export could wait for this very process. */
export const diskAt = (path = ''): object => ({
  'node-name': 'disk',
  driver: 'raw',
  discard: 'unmap',
  file: {
    ...(/^\/dev\/[^/]+$/.test(path) ? BLOCK_DEVICE : { driver: 'file' }),
    filename: FILES.disk,
    locking: 'off',
    discard: 'unmap',
  },
});

/** A spare has the device before it knows its snapshot, so a machine without modules gets an empty disk. */
export const modulesAt = (path: string | undefined): object => ({
  'node-name': 'modules',
  'read-only': true,
  ...(path ? { driver: 'file', filename: FILES.modules, locking: 'off' } : { driver: 'null-co', size: 0 }),
});

const ram = (memoryMiB: number): object => ({ id: 'ram', size: memoryMiB * MIB, merge: false, dump: false });

export const blankMemory = (memoryMiB: number): object => ({ 'qom-type': 'memory-backend-ram', ...ram(memoryMiB) });

export const mappedMemory = (memoryMiB: number): object[] => [
  // The memory backend spins for ever on a link to nothing. This unused object opens it first, and fails.
  { 'qom-type': 'rng-random', id: 'memory-exists', filename: FILES.memory },
  { 'qom-type': 'memory-backend-file', ...ram(memoryMiB), share: false, 'mem-path': FILES.memory },
];
