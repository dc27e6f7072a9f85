import { LRUCache } from 'lru-cache';
import type { Logger } from 'pino';
import type { Database } from '../../db/database.ts';
import { getMeta, setMeta } from '../../db/meta.ts';
import type { SandboxIndex } from '../../db/sandboxes.ts';
import { type Hold, type StoredObject, StoredObjects, VOLUMES } from '../../db/stored-objects.ts';
import { Manifest } from '../../domain/manifest.ts';
import { ClientState } from '../../domain/sandbox.ts';
import { ownerOf } from '../../domain/teams.ts';
import { Template } from '../../domain/template.ts';
import { unnumberedSnapshotId } from '../../domain/timeline/checkpoints.ts';
import { BASE_TEMPLATE_ID } from '../../store/catalog.ts';
import { TeamExports, unexpired } from '../../store/exports.ts';
import { keys } from '../../store/keys.ts';
import type { ObjectStore } from '../../store/object-store.ts';
import { withoutSuperseded } from '../../store/versions.ts';
import { inBatches, inParallel } from '../../util/streams.ts';
import { Doubts } from './doubts.ts';
import { idOf } from './folders.ts';
import { originOf } from './schemas.ts';
import { Tally } from './tally.ts';

const MAX_MANIFESTS = 10_000;
const SANDBOXES_AT_ONCE = 1_000;
/** Is set once every team has been measured. */
const MEASURED = 'stored-objects';

export interface StorageMeterOptions {
  store: ObjectStore;
  database: Database;
  index: SandboxIndex;
  logger: Logger;
}

/** Rebuilding a public template must not make its owner the second to have published a layer. */
const earliest = (known: Hold | undefined, since: number | undefined): number | undefined =>
  since === undefined ? undefined : Math.min(since, known?.publicSince ?? since);

/** Keeps the database's list of what each team holds in the store. A measurement replaces rows; an addition only adds. */
export class StorageMeter {
  readonly objects: StoredObjects;
  readonly #options: StorageMeterOptions;
  readonly #manifests = new LRUCache<string, Manifest>({ max: MAX_MANIFESTS });

  constructor(options: StorageMeterOptions) {
    this.#options = options;
    this.objects = new StoredObjects(options.database);
  }

  /** A tally that has the open sandboxes of one team, or of all. */
  async begin(teamId?: string): Promise<Tally> {
    const tally = new Tally();
    const query = {
      teamId,
      states: ClientState.options,
      metadata: {},
      order: 'asc',
      limit: SANDBOXES_AT_ONCE,
    } as const;
    for (let page = await this.#options.index.list(query); ;) {
      for (const sandbox of page.sandboxes) tally.addSandbox(sandbox);
      if (!page.next) return tally;
      page = await this.#options.index.list({ ...query, after: page.next });
    }
  }

  /** Writes a tally of every team. */
  async record(tally: Tally): Promise<void> {
    for (const teamId of new Set([...tally.held.keys(), ...(await this.objects.teamIds())])) {
      await this.#replace(tally, teamId);
    }
    await this.#options.database.run((db) => setMeta(db, MEASURED, 'all'));
  }

  /** Measures every team, unless that has been done since the database was new. */
  async fill(): Promise<void> {
    const { database } = this.#options;
    if (await database.run((db) => getMeta(db, MEASURED))) return;
    const tally = await this.begin();
    await this.#addListed(tally, 'templates/');
    for await (const key of this.#options.store.list(keys.allExports)) await this.#addExports(tally, idOf(key));
    await this.#addManifests(tally);
    await this.record(tally);
  }

  /** Reads only what that team has. */
  async measure(teamId: string): Promise<void> {
    const tally = await this.begin(teamId);
    const owner = ownerOf({ id: teamId });
    for (const index of [keys.builtIndex(owner), keys.snapshotIndex(owner)]) await this.#addListed(tally, index);
    await this.#addExports(tally, teamId);
    await this.#addManifests(tally);
    await this.#replace(tally, teamId);
  }

  /** Adds what a template holds now. This never fails, since the next measurement finds the same. */
  addTemplate(id: string): Promise<void> {
    return this.#add((tally) => this.#addTemplates(tally, [id]));
  }

  /** Adds a snapshot that has just become durable, as `addTemplate` does. If no sandbox made it, it is `base`. */
  addSnapshot(id: string): Promise<void> {
    return this.#add(async (tally) => {
      const sandbox = await this.#options.index.find(originOf(id).maker);
      if (sandbox) tally.addSandbox(sandbox, id);
      else await this.#addTemplates(tally, [BASE_TEMPLATE_ID]);
    });
  }

  /** Adds a team's archives, as `addTemplate` does. */
  addExports(teamId: string): Promise<void> {
    return this.#add((tally) => this.#addExports(tally, teamId));
  }

  async #add(addHolders: (tally: Tally) => Promise<void>): Promise<void> {
    try {
      const tally = new Tally();
      await addHolders(tally);
      await inParallel(tally.snapshotIds, (id) => this.#addManifest(tally, id));
      for (const [teamId, held] of tally.held) {
        const known = await this.objects.among(teamId, [...held.keys()]);
        const objects = await inParallel(held, async ([key, hold]) => {
          const old = known.get(key);
          return old && hold.publicSince === undefined ? old : this.#objectOf(key, hold, old);
        });
        await this.objects.put(teamId, objects);
      }
    } catch (err) {
      this.#options.logger.debug({ err }, 'could not add to the stored bytes');
    }
  }

  async #replace(tally: Tally, teamId: string): Promise<void> {
    const held = tally.held.get(teamId) ?? new Map<string, Hold>();
    const known = await this.objects.all(teamId);
    const changed = [...held].filter(([key, { templateId, publicSince }]) => {
      const old = known.get(key);
      return old?.templateId !== templateId || old.publicSince !== earliest(old, publicSince);
    });
    await this.objects.put(
      teamId,
      await inParallel(changed, ([key, hold]) => this.#objectOf(key, hold, known.get(key))),
    );
    const gone = [...known.keys()].filter((key) => key !== VOLUMES && !held.has(key));
    await this.objects.remove(teamId, gone, tally.begunAt);
  }

  /** A layer that is read from its registry is not in the store, and has no size. */
  async #objectOf(key: string, { templateId, publicSince }: Hold, known?: StoredObject): Promise<StoredObject> {
    const bytes = known?.bytes ?? (await this.#options.store.size(key)) ?? 0;
    return { key, bytes, templateId, publicSince: earliest(known, publicSince) };
  }

  async #addListed(tally: Tally, folder: string): Promise<void> {
    for await (const batch of inBatches(this.#options.store.list(folder)))
      await this.#addTemplates(tally, batch.map(idOf));
  }

  /** Garbage collection reports damaged records, which count for nothing here. */
  async #addTemplates(tally: Tally, ids: string[]): Promise<void> {
    const { store } = this.#options;
    await inParallel(ids, async (id) => {
      const template = await new Doubts().read(store, keys.template(id), Template, () => undefined);
      if (!template) return;
      const tags = await Promise.all(template.tags.map((entry) => withoutSuperseded(store, entry)));
      tally.addTemplate({ ...template, tags });
    });
  }

  async #addExports(tally: Tally, teamId: string): Promise<void> {
    const record = await new Doubts().read(this.#options.store, keys.exports(teamId), TeamExports, () => undefined);
    for (const each of unexpired(record?.exports)) tally.addExport(teamId, each);
  }

  async #addManifests(tally: Tally): Promise<void> {
    const checkpoints = await inParallel(tally.checkpointedIds, (id) => this.#checkpointsOf(id));
    await inParallel([...tally.snapshotIds, ...checkpoints.flat()], (id) => this.#addManifest(tally, id));
  }

  async #addManifest(tally: Tally, id: string): Promise<void> {
    const manifest =
      this.#manifests.get(id) ??
      (await new Doubts().read(this.#options.store, keys.manifest(id), Manifest, () => undefined));
    if (!manifest) return;
    this.#manifests.set(id, manifest);
    tally.addManifest(manifest);
  }

  async #checkpointsOf(sandboxId: string): Promise<string[]> {
    const prefix = keys.manifest(unnumberedSnapshotId(sandboxId, '')).replace(/\.json$/, '');
    const ids: string[] = [];
    for await (const key of this.#options.store.list(prefix.slice(0, prefix.lastIndexOf('/') + 1), prefix)) {
      if (!key.startsWith(prefix)) break;
      if (key === keys.manifest(idOf(key))) ids.push(idOf(key));
    }
    return ids;
  }
}
