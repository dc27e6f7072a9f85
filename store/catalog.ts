import { setTimeout as sleep } from 'node:timers/promises';
import { derivedId } from '../domain/ids.ts';
import { isId } from '../domain/names.ts';
import { FORMAT } from '../domain/record.ts';
import { type Owned, scopeOf } from '../domain/teams.ts';
import {
  BASE_TEMPLATE,
  type Boot,
  type Build,
  type Publication,
  reassigned,
  type TagEntry,
  Template,
  type TemplateReference,
} from '../domain/template.ts';
import { keys } from './keys.ts';
import type { ObjectStore } from './object-store.ts';
import { getRecord, updateRecord } from './records.ts';
import { withoutSuperseded } from './versions.ts';

const REMOVAL_POLL_MS = 50;
/** Each create reads its template's record, so that stays small. */
const MAX_BOOTS = 32;

/** A name's id follows from the name, so a look-up is one read and racing builders of a name meet in one record. */
export const templateIdOf = (name: string, teamId?: string): string =>
  derivedId('template', name, ...scopeOf({ teamId }));

export const BASE_TEMPLATE_ID = templateIdOf(BASE_TEMPLATE);

/** Built templates, all users' snapshots, or those of one sandbox. */
export type TemplateKind = 'built' | 'snapshots' | { sandboxId: string };

export interface ResolvedTemplate {
  template: Template;
  build: Build;
}

export interface TemplatePage {
  templates: Template[];
  /** Present while more may follow. */
  after?: string;
}

function indexOf(kind: TemplateKind, teamId?: string): string {
  if (kind === 'built') return keys.builtIndex(teamId);
  return kind === 'snapshots' ? keys.snapshotIndex(teamId) : keys.sandboxSnapshotIndex(kind.sandboxId);
}

export const indexesOf = ({ sandboxId }: Build, teamId?: string): string[] =>
  sandboxId === undefined ? [indexOf('built', teamId)] : [indexOf('snapshots', teamId), indexOf({ sandboxId })];

/** `tag` may be a build's id. */
export function versionOf(template: Template | undefined, tag: string): ResolvedTemplate | undefined {
  const build = template?.tags.find((entry) => entry.tag === tag || entry.build.id === tag)?.build;
  return template && build && { template, build };
}

const unlessDeleted = (template: Template | undefined): Template | undefined =>
  template?.tags.length ? template : undefined;

const requestTimeOf = ({ requestedAt, createdAt }: Build): number => Date.parse(requestedAt ?? createdAt);

export const isOfKind = (build: Build, kind: TemplateKind): boolean => indexesOf(build).includes(indexOf(kind));

/** The names of templates and snapshots. Each team has its own, and no `teamId` stands for `default`. */
export class Catalog {
  readonly #store: ObjectStore;
  readonly #view: ((stored: Template) => Promise<Template>) | undefined;

  /** Each template that is read passes through `view`. */
  constructor(store: ObjectStore, view?: (stored: Template) => Promise<Template>) {
    this.#store = store;
    this.#view = view;
  }

  async find(nameOrId: string, teamId?: string): Promise<Template | undefined> {
    const byId = isId(nameOrId) ? await this.get(nameOrId) : undefined;
    return byId && byId.teamId === teamId ? byId : this.get(templateIdOf(nameOrId, teamId));
  }

  async resolve({ name, tag }: TemplateReference, teamId?: string): Promise<ResolvedTemplate | undefined> {
    return versionOf(await this.find(name, teamId), tag);
  }

  /** Safe to repeat. */
  async publish(publication: Publication): Promise<void> {
    const { build, teamId, templateId } = publication;
    const entries = indexesOf(build, teamId).map((index) => keys.indexEntry(index, templateId));
    // The index first, so that a crash cannot leave a template that no list shows.
    await Promise.all(entries.map((entry) => this.#store.put(entry, '', null)));
    while (!(await this.#tag(publication))) await sleep(REMOVAL_POLL_MS);
    // The collector may just have removed an entry that an earlier template of this name had left.
    await Promise.all(
      entries.map(async (entry) => (await this.#store.size(entry)) ?? this.#store.put(entry, '', null)),
    );
  }

  /** Writes nothing while the collector is removing the record of a deleted template of this name. */
  #tag(publication: Publication): Promise<Template | undefined> {
    const { templateId, teamId, name, tags: wanted, build, keepNewer } = publication;
    const now = new Date().toISOString();
    return updateRecord(this.#store, keys.template(templateId), Template, async (stored) => {
      if (Date.now() < (stored?.removingUntil ?? 0)) return undefined;
      const current = unlessDeleted(stored);
      const kept = current?.tags.filter((entry) => keepNewer && requestTimeOf(entry.build) > requestTimeOf(build));
      const tags = wanted.filter((tag) => !kept?.some((entry) => entry.tag === tag));
      if (current && tags.length === 0) return current;
      const known = current?.tags.some((entry) => entry.build.id === build.id) ?? false;
      const others = current?.tags.filter((entry) => !tags.includes(entry.tag)) ?? [];
      const entryOf = async (tag: string): Promise<TagEntry> => {
        const before = current?.tags.find((entry) => entry.tag === tag);
        return reassigned(before && (await withoutSuperseded(this.#store, before)), { tag, build, assignedAt: now });
      };
      return {
        ...(current ?? { format: FORMAT, id: templateId, teamId, name, createdAt: now }),
        public: publication.public ?? current?.public ?? false,
        updatedAt: now,
        buildCount: (current?.buildCount ?? 0) + (known ? 0 : 1),
        tags: [...others, ...(await Promise.all(tags.map(entryOf)))],
      };
    });
  }

  /**
   * Removes one tag or all of them, and says whether there was any. Sandboxes and snapshots made from the template name
   * their own layers, so they are not affected.
   */
  delete({ id }: Template, tag?: string): Promise<boolean> {
    return this.#untag(id, (entry) => entry.tag === (tag ?? entry.tag));
  }

  /** Removes the tags that name one build. */
  async withdraw(templateId: string, buildId: string): Promise<void> {
    await this.#untag(templateId, ({ build }) => build.id === buildId);
  }

  async #untag(id: string, goes: (entry: TagEntry) => boolean): Promise<boolean> {
    // An entry with no tags stands for no template. Deleting the object could take a racing build with it.
    const changed = await updateRecord(this.#store, keys.template(id), Template, (current) => {
      const tags = current?.tags.filter((entry) => !goes(entry)) ?? [];
      return current && tags.length < current.tags.length ? { ...current, tags } : undefined;
    });
    return changed !== undefined;
  }

  /** Safe to repeat. It does nothing for a build that no tag names any more. */
  async addBoot(templateId: string, buildId: string, boot: Boot): Promise<void> {
    const withBoot = (entry: TagEntry): TagEntry => {
      const { build } = entry;
      const others = build.boots?.filter(({ snapshot }) => snapshot.id !== boot.snapshot.id) ?? [];
      return build.id === buildId
        ? { ...entry, build: { ...build, boots: [boot, ...others].slice(0, MAX_BOOTS) } }
        : entry;
    };
    await updateRecord(this.#store, keys.template(templateId), Template, (current) =>
      current?.tags.some(({ build }) => build.id === buildId)
        ? { ...current, tags: current.tags.map(withBoot) }
        : undefined,
    );
  }

  /** A snapshot that is saved under the name later stays private until this is called again. */
  async setPublic({ id }: Template, isPublic: boolean): Promise<void> {
    await updateRecord(this.#store, keys.template(id), Template, (current) => {
      if (!current) return undefined;
      const snapshots = current.tags.flatMap(({ build }) => (isOfKind(build, 'snapshots') ? build.id : []));
      return { ...current, public: isPublic, publicSnapshots: isPublic ? snapshots : undefined };
    });
  }

  async list(kind: TemplateKind, page: Owned & { limit: number; after?: string }): Promise<TemplatePage> {
    const templates: Template[] = [];
    for await (const id of this.ids(kind, page)) {
      const template = await this.get(id);
      // The index of a sandbox may be another team's.
      if (template?.teamId !== page.teamId || !template?.tags.some(({ build }) => isOfKind(build, kind))) continue;
      if (templates.length === page.limit) return { templates, after: templates.at(-1)?.id };
      templates.push(template);
    }
    return { templates };
  }

  /** In ascending order. Some are of templates that have been deleted, or whose first build has not succeeded. */
  async *ids(kind: TemplateKind, { teamId, after }: Owned & { after?: string }): AsyncGenerator<string> {
    const index = indexOf(kind, teamId);
    for await (const key of this.#store.list(index, after && keys.indexEntry(index, after))) {
      yield key.slice(key.lastIndexOf('/') + 1);
    }
  }

  async get(id: string): Promise<Template | undefined> {
    const template = unlessDeleted(await getRecord(this.#store, keys.template(id), Template));
    return template && this.#view ? this.#view(template) : template;
  }
}
