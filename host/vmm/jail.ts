import { mkdirSync, writeFileSync } from 'node:fs';
import { readFile } from 'node:fs/promises';
import { basename, join, resolve } from 'node:path';
import { z } from 'zod';
import { GUEST_NETWORK } from '../../domain/guest.ts';
import { hasCode, unlessMissing } from '../../util/errors.ts';
import { exposeToOomKiller } from '../../util/oom.ts';
import { type DetachedProcess, endProcess } from '../../util/process.ts';
import { Spawner } from '../spawner.ts';
import { Cgroup, cgroupIn, type CgroupParent, moveInto, removeCgroup } from './cgroups.ts';
import { FILES, WORK_FOLDER } from './folder.ts';
import type { Grant, Launch, Launching } from './launch.ts';

/** What `aenv-jail` follows. It is written before any cgroup is made, and so tells a later process what to remove. */
const PLAN_FILE = 'jail.json';
const Plan = z.object({ cgroups: z.array(Cgroup) });

export interface JailOptions {
  /** The folder of `aenv-jail`. */
  nativeDir: string;
  /** A VMM's user and group are this plus its pid. */
  firstUid: number;
  cgroupParents: CgroupParent[];
}

const absolute = (files: Grant[]): Grant[] => files.map((file) => ({ ...file, path: resolve(file.path) }));

/** Gives each VMM a user, a root folder and cgroups of its own. */
export class Jails implements Launching {
  readonly jailed = true;
  readonly #options: JailOptions;
  readonly #helper: string;
  readonly #jailer: string | undefined;
  readonly #spawner: Spawner;

  /** `jailer` is Firecracker's. */
  constructor(options: JailOptions, jailer?: string) {
    this.#options = options;
    this.#helper = join(options.nativeDir, 'aenv-jail');
    this.#jailer = jailer;
    this.#spawner = new Spawner(join(options.nativeDir, 'aenv-netns'));
  }

  async start(launch: Launch): Promise<DetachedProcess> {
    const directory = resolve(launch.directory);
    const cgroups = this.#options.cgroupParents.map((parent) => cgroupIn(parent, basename(directory), launch));
    const plan = {
      directory,
      program: launch.program,
      jailer: this.#jailer,
      networkNamespace: launch.namespacePath,
      tap: GUEST_NETWORK.tap,
      firstUser: this.#options.firstUid,
      cgroups,
      files: absolute(launch.files),
    };
    writeFileSync(join(directory, PLAN_FILE), JSON.stringify(plan));
    mkdirSync(join(directory, WORK_FOLDER), { mode: 0o700 });
    // The helper becomes the VMM, under the same pid.
    const vmm = await this.#spawner.start(this.#helper, ['run', PLAN_FILE, ...launch.args], {
      cwd: directory,
      logPath: join(directory, FILES.log),
    });
    exposeToOomKiller(vmm.id.pid);
    // It joins those of v1 itself. The wait for v2 passes while the VMM loads, before it has a guest.
    try {
      for (const cgroup of cgroups) if (cgroup.version === 2) await moveInto(cgroup, vmm.id.pid);
    } catch (error) {
      // The last words of a VMM that has already ended say more.
      if (hasCode(error, 'ESRCH')) return vmm;
      await endProcess(vmm.id);
      await removeCgroups(directory);
      throw error;
    }
    return vmm;
  }

  async give(_directory: string, { id }: DetachedProcess, files: Grant[]): Promise<void> {
    const args = ['give', String(id.pid), String(this.#options.firstUid + id.pid)];
    await this.#spawner.run({ program: this.#helper, args, input: JSON.stringify(absolute(files)) });
  }
}

/** All else of a jail ends with its VMM. Safe to repeat. */
export async function removeCgroups(directory: string): Promise<void> {
  const text = await unlessMissing(readFile(join(directory, PLAN_FILE), 'utf8'));
  let plan: unknown;
  try {
    plan = JSON.parse(text ?? '');
  } catch {
    return; // No cgroup was made yet, or a power cut has taken them all.
  }
  await Promise.all(Plan.parse(plan).cgroups.map(removeCgroup));
}
