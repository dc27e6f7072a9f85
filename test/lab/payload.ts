import { existsSync } from 'node:fs';
import { mkdir, realpath, rm, writeFile } from 'node:fs/promises';
import { dirname, join, resolve } from 'node:path';
import { execa } from 'execa';
import type { Toolchain } from '../../host/setup/toolchain.ts';
import { SOURCE_FOLDERS } from '../../scripts/folder-rule.js';

const CHECKOUT = resolve(import.meta.dirname, '../..');
const CHECKOUT_PARTS = [
  ...SOURCE_FOLDERS,
  'bin',
  'node_modules',
  'package.json',
  'test',
  'tsconfig.json',
  'vitest.config.ts',
];

/** These must match the lab's loader, so the lab's own are used. */
const C_LIBRARY = /^(ld-linux.*|lib(c|m|dl|rt|pthread|util|resolv)\.so.*)$/;

/** Where the lab mounts the disk. */
export const LAB = '/lab';

export interface Payload {
  toolchain: Toolchain;
  /** What the lab runs, in the checkout. @default Node */
  program?: string;
  args: string[];
  /** Does work ahead in the checkout's copy, whose files are hard links and must not be changed. */
  prepare?: (checkout: string) => Promise<unknown>;
  env: Record<string, string>;
}

/** Puts a file or folder on the disk, and returns its path in the lab. */
type AddFile = (from: string, name: string) => Promise<string>;

export interface Contents extends Pick<Payload, 'program' | 'args' | 'prepare'> {
  /** Files and folders of the checkout. */
  parts: string[];
  /** Those whose shared libraries are needed. */
  programs: string[];
  /** Adds all else, and returns the command's variables. */
  furnish: (add: AddFile) => Promise<Record<string, string>>;
}

/** Hard links where the two paths share a file system. */
async function place(from: string, to: string): Promise<void> {
  const source = await realpath(from);
  await mkdir(dirname(to), { recursive: true });
  await execa('cp', ['--archive', '--link', source, to]).catch(async () => {
    await rm(to, { recursive: true, force: true });
    await execa('cp', ['--archive', source, to]);
  });
}

async function sharedLibraries(programs: string[]): Promise<Map<string, string>> {
  // It fails on a static program, which needs none.
  const { stdout } = await execa('ldd', programs, { reject: false });
  const found = [...stdout.matchAll(/^\s+(\S+) => (\/.+) \(0x/gm)].map(
    ([, name = '', path = '']) => [name, path] as const,
  );
  return new Map(found.filter(([name]) => !C_LIBRARY.test(name)));
}

/** Makes the disk that holds the checkout, Node, the toolchain and the command to run, in `folder`. */
export function buildPayload(folder: string, { toolchain, env, ...command }: Payload): Promise<string> {
  const { firecracker, jailer } = toolchain;
  const furnish = async (add: AddFile): Promise<Record<string, string>> => {
    const inside: Toolchain = {
      temporal: await add(toolchain.temporal, 'bin/temporal'),
      nativeDir: await add(toolchain.nativeDir, 'native'),
      qemu: '/bin/false', // The lab has none.
      firecracker: firecracker && (await add(firecracker, 'bin/firecracker')),
      jailer: jailer && (await add(jailer, 'bin/jailer')),
      kernel: await add(toolchain.kernel, 'guest/vmlinux'),
      initramfs: await add(toolchain.initramfs, 'guest/initramfs'),
      modules: { ...toolchain.modules, path: await add(toolchain.modules.path, 'guest/modules') },
      base: { ...toolchain.base, path: await add(toolchain.base.path, 'guest/base') },
    };
    return {
      ...env,
      ...(inside.firecracker && { AENV_VMM: 'firecracker', AENV_FIRECRACKER: inside.firecracker }),
      AENV_LAB_TOOLCHAIN: JSON.stringify(inside),
    };
  };
  return packDisk(folder, { parts: CHECKOUT_PARTS, programs: firecracker ? [firecracker] : [], furnish, ...command });
}

/** Makes a disk that holds Node and `contents`, in `folder`. */
export async function packDisk(folder: string, contents: Contents): Promise<string> {
  const { parts, programs, furnish, program, args, prepare } = contents;
  const stage = join(folder, 'stage');
  const add: AddFile = async (from, name) => {
    await place(from, join(stage, name));
    return join(LAB, name);
  };
  for (const part of parts) {
    if (existsSync(join(CHECKOUT, part))) await add(join(CHECKOUT, part), join('checkout', part));
  }
  const libraries = await sharedLibraries([process.execPath, ...programs]);
  await mkdir(join(stage, 'lib'));
  for (const [name, path] of libraries) await add(path, join('lib', name));
  const node = await add(process.execPath, 'bin/node');

  const variables = { ...(await furnish(add)), HOME: '/root', PATH: `${LAB}/bin:/usr/sbin:/usr/bin:/sbin:/bin` };
  const words = [...Object.entries(variables).map(([name, value]) => `${name}=${value}`), program ?? node, ...args];
  await writeFile(join(stage, 'command'), words.map((word) => `${word}\0`).join(''));

  await prepare?.(join(stage, 'checkout'));

  const disk = join(folder, 'payload');
  await execa('mke2fs', [
    '-t',
    'ext4',
    '-O',
    '^has_journal',
    '-T',
    'largefile',
    '-N',
    '200000',
    '-d',
    stage,
    disk,
    '32G',
  ]);
  await rm(stage, { recursive: true });
  return disk;
}

/** A file that the run left on the disk, by its path there; empty if there is none. */
export async function readResult(disk: string, name: string): Promise<string> {
  return (await execa('debugfs', ['-c', '-R', `cat /${name}`, disk])).stdout;
}
