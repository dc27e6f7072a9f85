import { existsSync } from 'node:fs';
import { opendir, readdir, readFile, rm, stat, writeFile } from 'node:fs/promises';
import { join } from 'node:path';
import type { Logger } from 'pino';
import { z } from 'zod';
import { ERROR_KINDS } from '../../domain/errors.ts';
import { Layer } from '../../domain/layer.ts';
import { Resources } from '../../domain/machine.ts';
import { GuestConfig, Manifest, ModulesDisk } from '../../domain/manifest.ts';
import { Id, sandboxWorkflowId, SnapshotId } from '../../domain/names.ts';
import { Egress, Ingress } from '../../domain/network.ts';
import { FORMAT, Format } from '../../domain/record.ts';
import { SandboxEnd } from '../../domain/sandbox.ts';
import { TeamId } from '../../domain/teams.ts';
import { VolumeMount } from '../../domain/volumes.ts';
import { isDraft, privateFolder, readRecord, replaceFile } from '../../store/files.ts';
import { rest } from '../../util/timers.ts';

/** As long as Temporal keeps a closed history, after which nothing can ask for that sandbox again. */
const ENDED_RETENTION_MS = 30 * 24 * 3600 * 1000;
const PRUNE_INTERVAL_MS = 24 * 3600 * 1000;

const IDLE_RETENTION_MS = 3600 * 1000;
const SUSPENDED_RETENTION_MS = 24 * IDLE_RETENTION_MS;

/** All that a later process needs to take over a running machine. */
export const MachineRecord = z.object({
  /** Of its folder and its disk export. */
  name: Id,
  epoch: z.int(),
  /** When it began to run, in milliseconds since 1970. */
  startedAt: z.number().optional(),
  idleSeconds: z.int().optional(),
  checkpoints: z.boolean().optional(),
  recordOutput: z.boolean().optional(),
  /** Its start is not answered, and it takes no traffic, until it has its first checkpoint. */
  opening: z.boolean().optional(),
  teamId: TeamId.optional(),
  templateId: z.string(),
  unsecured: z.boolean().optional(),
  ingress: Ingress.optional(),
  egress: Egress.optional(),
  /** The operation that last changed `egress`. */
  egressOperation: z.int().optional(),
  /** As in a manifest's memory. */
  volumes: z.array(VolumeMount).optional(),
  slot: z.int(),
  resources: Resources,
  guest: GuestConfig,
  disk: z.array(Layer),
  drives: Manifest.shape.drives,
  modules: ModulesDisk.optional(),
  /** The memory image that the VMM maps. A machine that booted has none. */
  restored: z.object({ snapshotId: SnapshotId, layers: z.array(Layer) }).optional(),
  /** The memory at the last capture. Absent from the start of a capture until it is known to have worked. */
  captured: z.array(Layer).optional(),
  /** A capture that began and is not known to have finished. The top layer of each writable disk may still need sealing. */
  capturing: z.object({ snapshotId: SnapshotId, stop: z.boolean() }).optional(),
});
export type MachineRecord = z.infer<typeof MachineRecord>;

const Entry = z.object({
  format: Format,
  id: Id,
  /** The workflow that decides about this sandbox. */
  owner: z.string(),
  /** No machine of this epoch or an earlier one may start. */
  endedEpoch: z.int(),
  /** The last capture that failed. It stays failed, since the workflow has been told so. */
  failedOperation: z.int(),
  /** Why `endedEpoch`'s machine did not start, for a second caller that asks for it. */
  startFailure: z.object({ kind: z.enum(ERROR_KINDS), message: z.string() }).optional(),
  machine: MachineRecord.optional(),
  /** The snapshot with memory that its last machine ended in. */
  pausedAs: SnapshotId.optional(),
  /** Clients still see it as running, so a signed URL must find it. */
  suspended: z.boolean().optional(),
  /** The death of `endedEpoch`'s machine, until the owner has been told. */
  death: SandboxEnd.optional(),
  /** This host asked for a suspension when it stopped, and asks for a wake when it starts. */
  wakeAtStart: z.boolean().optional(),
});
export type Entry = z.infer<typeof Entry>;

export const newEntry = (id: string, owner: string): Entry => ({
  format: FORMAT,
  id,
  owner,
  endedEpoch: 0,
  failedOperation: 0,
});

export const isBuild = ({ id, owner }: Entry): boolean => owner !== sandboxWorkflowId(id);

/** Blocks that never reached the disk are missing or read as zeros. */
function isTorn(text: string): boolean {
  try {
    JSON.parse(text);
    return false;
  } catch {
    return true;
  }
}

/** What this host remembers of each sandbox, on disk, in order to repeat nothing and to refuse what is stale. */
export class Ledger {
  readonly #open: string;
  readonly #ended: string;
  readonly #entries = new Map<string, Entry>();
  /** The ids whose files are behind. */
  readonly #unsaved = new Set<string>();
  readonly #logger: Logger;

  private constructor(open: string, ended: string, logger: Logger) {
    this.#logger = logger;
    this.#open = open;
    this.#ended = ended;
  }

  static async open(directory: string, logger: Logger): Promise<Ledger> {
    const ledger = new Ledger(await privateFolder(directory, 'open'), await privateFolder(directory, 'ended'), logger);
    for (const name of await readdir(ledger.#open)) {
      const path = join(ledger.#open, name);
      // Only a power cut leaves a torn file, and that has ended the machine too.
      if (isDraft(name) || isTorn(await readFile(path, 'utf8'))) {
        logger.debug({ path }, 'removing an unfinished ledger entry');
        await rm(path);
        continue;
      }
      const entry = await readRecord(path, Entry);
      if (entry) ledger.#entries.set(entry.id, entry);
    }
    return ledger;
  }

  get(id: string): Entry | undefined {
    return this.#entries.get(id);
  }

  all(): Entry[] {
    return [...this.#entries.values()];
  }

  async put(entry: Entry): Promise<void> {
    await replaceFile(this.#pathOf(entry.id), JSON.stringify(entry));
    this.#entries.set(entry.id, entry);
    this.#unsaved.delete(entry.id);
  }

  /** For what has already happened, and so must hold even if the disk is full. `tidy` then writes it later. */
  async note(entry: Entry): Promise<void> {
    this.#entries.set(entry.id, entry);
    await this.put(entry).catch((err: unknown) => {
      if (!this.#unsaved.has(entry.id)) this.#logger.warn({ err, sandbox: entry.id }, 'the ledger is behind');
      this.#unsaved.add(entry.id);
    });
  }

  hasEnded(id: string): boolean {
    return existsSync(join(this.#ended, id));
  }

  async end(id: string): Promise<void> {
    await writeFile(join(this.#ended, id), '');
    await this.#forget(id);
  }

  /** Writes an entry that is behind, and forgets one that has been idle for long. */
  async tidy(id: string): Promise<void> {
    const entry = this.#entries.get(id);
    if (entry && this.#unsaved.has(id)) return this.note(entry);
    if (!entry || (entry.machine ?? entry.death ?? entry.wakeAtStart)) return;
    const retention = entry.suspended ? SUSPENDED_RETENTION_MS : IDLE_RETENTION_MS;
    if ((await stat(this.#pathOf(id))).mtimeMs < Date.now() - retention) await this.#forget(id);
  }

  /** Forgets the sandboxes that ended long ago, now and then, until `signal` aborts. There may be millions. */
  async pruneEnded(signal: AbortSignal): Promise<void> {
    while (!signal.aborted) {
      try {
        for await (const { name } of await opendir(this.#ended)) {
          if (signal.aborted) return;
          const path = join(this.#ended, name);
          if ((await stat(path)).mtimeMs < Date.now() - ENDED_RETENTION_MS) await rm(path);
        }
      } catch (error) {
        this.#logger.warn({ err: error }, 'could not prune the ledger');
      }
      await rest(PRUNE_INTERVAL_MS, signal);
    }
  }

  async #forget(id: string): Promise<void> {
    await rm(this.#pathOf(id), { force: true });
    this.#entries.delete(id);
    this.#unsaved.delete(id);
  }

  #pathOf(id: string): string {
    return join(this.#open, `${id}.json`);
  }
}
