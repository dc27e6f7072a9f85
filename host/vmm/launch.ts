import { symlinkSync } from 'node:fs';
import { join, resolve } from 'node:path';
import { type DetachedProcess, spawnDetached } from '../../util/process.ts';
import { FILES } from './folder.ts';
import type { SpawnOptions } from './machine.ts';

/** A file that a VMM finds in its working folder, by `name`. */
export interface Grant {
  name: string;
  path: string;
  writable: boolean;
}

export interface Launch extends SpawnOptions {
  program: string;
  args: string[];
  files: Grant[];
}

/** How a VMM's process comes to be. */
export interface Launching {
  readonly jailed: boolean;
  start(launch: Launch): Promise<DetachedProcess>;
  /** Gives files to a VMM that answers and has run no guest. */
  give(directory: string, vmm: DetachedProcess, files: Grant[]): Promise<void>;
}

function link(directory: string, files: Grant[]): void {
  for (const { name, path } of files) symlinkSync(resolve(path), join(directory, name));
}

/** As root, with nothing around it but its network namespace: the baseline of the benchmarks. */
export const BARE: Launching = {
  jailed: false,
  start({ directory, namespacePath, program, args, files }) {
    link(directory, files);
    // nsenter becomes the VMM, under the same pid.
    const command = [`--net=${namespacePath}`, '--', program, ...args];
    return spawnDetached('nsenter', command, { cwd: directory, logPath: join(directory, FILES.log) });
  },
  give: async (directory, _vmm, files) => link(directory, files),
};
