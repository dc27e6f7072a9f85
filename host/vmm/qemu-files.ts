// How QEMU is told of a machine's files, on its command line or through its monitor.
import { MIB } from '../../domain/manifest.ts';
import { isUblkPath } from '../layers/disk-export.ts';
import { driveFile, FILES } from './folder.ts';
import type { MachineOptions } from './machine.ts';

export const INCOMING = `unix:${FILES.incomingSocket}`;

/** The guest has its own cache, so a block device is used without the host's. */
const BLOCK_DEVICE = { driver: 'host_device', cache: { direct: true } };

/** Goes by the path, since a look at an export could wait for this very process. */
const writable = (name: string, path: string): object => ({
  'node-name': name,
  driver: 'raw',
  discard: 'unmap',
  file: {
    ...(isUblkPath(path) ? BLOCK_DEVICE : { driver: 'file' }),
    filename: name,
    locking: 'off',
    discard: 'unmap',
  },
});

const readOnly = (name: string): object => ({
  'node-name': name,
  'read-only': true,
  driver: 'file',
  filename: name,
  locking: 'off',
});

/** A spare has the device before it knows its snapshot, so a machine without modules gets an empty disk. */
const NO_MODULES = { 'node-name': FILES.modules, 'read-only': true, driver: 'null-co', size: 0 };

/** Each node has the name of its file. */
export const blockNodes = ({ diskPath, modulesPath, drives = [] }: MachineOptions): object[] => [
  writable(FILES.disk, diskPath),
  modulesPath ? readOnly(FILES.modules) : NO_MODULES,
  ...drives.map((drive, index) =>
    drive.readOnly ? readOnly(driveFile(index)) : writable(driveFile(index), drive.path),
  ),
];

const ram = (memoryMiB: number): object => ({ id: 'ram', size: memoryMiB * MIB, merge: false, dump: false });

export const blankMemory = (memoryMiB: number): object => ({ 'qom-type': 'memory-backend-ram', ...ram(memoryMiB) });

export const mappedMemory = (memoryMiB: number): object[] => [
  // The memory backend spins for ever on a link to nothing. This unused object opens it first, and fails.
  { 'qom-type': 'rng-random', id: 'memory-exists', filename: FILES.memory },
  { 'qom-type': 'memory-backend-file', ...ram(memoryMiB), share: false, 'mem-path': FILES.memory },
];
