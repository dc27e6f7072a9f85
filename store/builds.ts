import { z } from 'zod';
import { BuildSecrets } from '../domain/builds/mounts.ts';
import { BuildPlan } from '../domain/builds/plan.ts';
import { BuildRecord, hasEnded } from '../domain/builds/record.ts';
import { AenvError } from '../domain/errors.ts';
import { DRIVES_FORMAT, FORMAT, Format } from '../domain/record.ts';
import type { ClusterSecret } from '../domain/secrets.ts';
import { keys } from './keys.ts';
import type { ObjectStore } from './object-store.ts';
import { getRecord, putRecord, updateRecord } from './records.ts';

/** `uploads` gives the upload of each files hash. It is not sealed, so that a collector can read it. */
export const StoredPlan = z.object({ format: Format, sealedPlan: z.string(), uploads: z.record(z.string(), z.uuid()) });

const StoredSecrets = z.object({ format: Format, sealedSecrets: z.string() });

const Lead = z.object({ format: Format, buildId: z.uuid() });

export interface OpenPlan extends BuildPlan {
  uploads: Record<string, string>;
}

const UUID_LENGTH = 36;

/** Sorts the newest first. */
const positionOf = ({ createdAt, id }: BuildRecord): string =>
  `${String(1e14 - Date.parse(createdAt)).padStart(14, '0')}-${id}`;

/** The builds that have been asked for, and the plans of those that have not ended. */
export class Builds {
  readonly #store: ObjectStore;
  readonly #secret: ClusterSecret;

  constructor(store: ObjectStore, secret: ClusterSecret) {
    this.#store = store;
    this.#secret = secret;
  }

  async create(record: BuildRecord): Promise<void> {
    await putRecord(this.#store, keys.build(record.id), record, null);
    if (record.bootOf) return;
    await Promise.all([
      this.#store.put(keys.templateBuilds(record.templateId) + positionOf(record), '', null),
      this.#store.put(keys.indexEntry(keys.builtIndex(record.teamId), record.templateId), '', null),
    ]);
  }

  get(id: string): Promise<BuildRecord | undefined> {
    return getRecord(this.#store, keys.build(id), BuildRecord);
  }

  async require(id: string): Promise<BuildRecord> {
    const record = await this.get(id);
    if (!record) throw new AenvError('failed', `Build ${id} is no longer in the store; build again.`);
    return record;
  }

  /** A build that has ended never changes. */
  async update(id: string, change: Partial<BuildRecord>): Promise<void> {
    await updateRecord(this.#store, keys.build(id), BuildRecord, (current) =>
      current && !hasEnded(current) ? { ...current, ...change, updatedAt: new Date().toISOString() } : undefined,
    );
    if (change.status !== 'ready' && change.status !== 'error') return;
    await Promise.all([keys.buildPlan(id), keys.buildSecrets(id)].map((key) => this.#store.delete(key)));
  }

  /** A template's builds, newest first. `position` says where a later call may go on. */
  async *of(templateId: string, after?: string): AsyncGenerator<{ record: BuildRecord; position: string }> {
    const folder = keys.templateBuilds(templateId);
    for await (const key of this.#store.list(folder, after && folder + after)) {
      const record = await this.get(key.slice(-UUID_LENGTH));
      if (record) yield { record, position: key.slice(folder.length) };
    }
  }

  /** Takes a build off its template's list. Its status can still be read. */
  unlist(record: BuildRecord): Promise<void> {
    return this.#store.delete(keys.templateBuilds(record.templateId) + positionOf(record));
  }

  /** The first plan stands. Returns whether this is that plan. */
  async savePlan(id: string, { uploads, ...plan }: OpenPlan): Promise<boolean> {
    const stored = { format: plan.drives ? DRIVES_FORMAT : FORMAT, sealedPlan: this.#secret.encrypt(plan), uploads };
    if (await putRecord(this.#store, keys.buildPlan(id), stored, null)) return true;
    const { uploads: _first, ...first } = await this.plan(id);
    return JSON.stringify(first) === JSON.stringify(BuildPlan.parse(plan));
  }

  async plan(id: string): Promise<OpenPlan> {
    const stored = await getRecord(this.#store, keys.buildPlan(id), StoredPlan);
    if (!stored) throw new AenvError('failed', `Build ${id} has ended; start a new one.`);
    return { ...this.#secret.decrypt(stored.sealedPlan, BuildPlan), uploads: stored.uploads };
  }

  /** The first stand. They are deleted when the build ends. */
  async saveSecrets(id: string, secrets: BuildSecrets): Promise<void> {
    const stored = { format: FORMAT, sealedSecrets: this.#secret.encrypt(secrets) };
    await putRecord(this.#store, keys.buildSecrets(id), stored, null);
  }

  async secrets({ secretsOf: id }: BuildPlan): Promise<Map<string, Buffer>> {
    if (id === undefined) return new Map();
    const stored = await getRecord(this.#store, keys.buildSecrets(id), StoredSecrets);
    if (!stored) throw new AenvError('failed', `Build ${id} has ended; start a new one.`);
    const secrets = Object.entries(this.#secret.decrypt(stored.sealedSecrets, BuildSecrets));
    return new Map(secrets.map(([name, value]) => [name, Buffer.from(value, 'base64')]));
  }

  /** Returns the build that runs `recipe`: the one that has claimed it if that still runs, else `buildId`. */
  async claim(recipe: string, buildId: string, isRunning: (buildId: string) => Promise<boolean>): Promise<string> {
    const key = keys.buildLead(recipe);
    for (;;) {
      const seen = (await getRecord(this.#store, key, Lead))?.buildId;
      if (seen === buildId || (seen !== undefined && (await isRunning(seen)))) return seen;
      await updateRecord(this.#store, key, Lead, (current) =>
        current?.buildId === seen ? { format: FORMAT, buildId } : undefined,
      );
    }
  }
}
