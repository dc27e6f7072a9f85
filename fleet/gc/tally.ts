import { type Hold, PLATFORM } from '../../db/stored-objects.ts';
import type { Export } from '../../domain/exports.ts';
import { layersOf, type Manifest } from '../../domain/manifest.ts';
import { CLIENT_STATE, type Sandbox } from '../../domain/sandbox.ts';
import { teamIdOf } from '../../domain/teams.ts';
import { type Template, versionsOf } from '../../domain/template.ts';
import { sandboxOfUnnumbered } from '../../domain/timeline/checkpoints.ts';
import { BASE_TEMPLATE_ID } from '../../store/catalog.ts';
import { keys } from '../../store/keys.ts';

const KINDS = ['public', 'private', 'sandbox'] as const;

interface Holder extends Hold {
  teamId: string;
  kind: (typeof KINDS)[number];
  /** When it was made, in milliseconds. */
  since: number;
}

/** An object that several of a team's holders share is listed under the oldest of the first kind. */
const precedes = (a: Holder, b: Holder): boolean =>
  (KINDS.indexOf(a.kind) - KINDS.indexOf(b.kind) || a.since - b.since) < 0;

/** Works out which layers, VMM states and archives each team holds. Add the holders first, and then their manifests. */
export class Tally {
  readonly begunAt = Date.now();
  /** By team, and then by key. */
  readonly held = new Map<string, Map<string, Holder>>();
  readonly #bySnapshot = new Map<string, Holder[]>();
  readonly #checkpointed = new Map<string, Holder>();

  get snapshotIds(): string[] {
    return [...this.#bySnapshot.keys()];
  }

  /** The sandboxes whose checkpoints count. */
  get checkpointedIds(): string[] {
    return [...this.#checkpointed.keys()];
  }

  addTemplate(template: Template): void {
    const { id: templateId, publicSnapshots = [] } = template;
    for (const { id, snapshot, sandboxId, boots = [], createdAt } of template.tags.flatMap(versionsOf)) {
      const since = Date.parse(createdAt);
      let holder: Holder = { teamId: teamIdOf(template), templateId, kind: 'private', since };
      if (templateId === BASE_TEMPLATE_ID) {
        holder = { ...holder, teamId: PLATFORM, kind: 'public', publicSince: 0 };
      } else if (template.public && (sandboxId === undefined || publicSnapshots.includes(id))) {
        holder = { ...holder, kind: 'public', publicSince: since };
      }
      this.#hold(snapshot.id, holder);
      // Any team can cause a boot of a public template, so its owner must not pay for those.
      const ofBoots = holder.kind === 'public' ? { ...holder, teamId: PLATFORM } : holder;
      for (const boot of boots) this.#hold(boot.snapshot.id, ofBoots);
    }
  }

  /** `snapshotId` is of the one that it holds, which is none while it runs. */
  addSandbox(
    { facts, status }: Sandbox,
    snapshotId = CLIENT_STATE[status.state] === 'paused' ? status.snapshot.id : undefined,
  ): void {
    const { templateId, startedAt } = facts;
    const holder: Holder = { teamId: teamIdOf(facts), templateId, kind: 'sandbox', since: Date.parse(startedAt) };
    if (snapshotId !== undefined) this.#hold(snapshotId, holder);
    if (facts.checkpoints) this.#checkpointed.set(facts.id, holder);
  }

  addExport(teamId: string, { id, templateId, archive, createdAt }: Export): void {
    const holder: Holder = { teamId, templateId, kind: 'private', since: Date.parse(createdAt) };
    if (archive) this.#heldBy(teamId).set(keys.archive(id, archive.id), holder);
  }

  /** One that no holder names is ignored. */
  addManifest(manifest: Manifest): void {
    const objects = layersOf(manifest).map(({ id }) => keys.layer(id));
    if (manifest.memory) objects.push(keys.vmmState(manifest.id));
    const sandbox = this.#checkpointed.get(sandboxOfUnnumbered(manifest.id) ?? '');
    for (const holder of [...(this.#bySnapshot.get(manifest.id) ?? []), ...(sandbox ? [sandbox] : [])]) {
      const held = this.#heldBy(holder.teamId);
      for (const key of objects) {
        const other = held.get(key);
        if (!other || precedes(holder, other)) held.set(key, holder);
      }
    }
  }

  #heldBy(teamId: string): Map<string, Holder> {
    const held = this.held.get(teamId) ?? new Map<string, Holder>();
    this.held.set(teamId, held);
    return held;
  }

  #hold(snapshotId: string, holder: Holder): void {
    const holders = this.#bySnapshot.get(snapshotId);
    if (holders) holders.push(holder);
    else this.#bySnapshot.set(snapshotId, [holder]);
  }
}
