import { AenvError } from '../../domain/errors.ts';
import { derivedUuid } from '../../domain/ids.ts';
import type { SnapshotRef } from '../../domain/manifest.ts';
import { FORMAT } from '../../domain/record.ts';
import type { Sandbox } from '../../domain/sandbox.ts';
import { owns, type Team } from '../../domain/teams.ts';
import { checkpointName, keptUntil, parseCheckpointName, type Retention } from '../../domain/timeline/checkpoints.ts';
import { applyEntries, type SandboxRecord } from '../../domain/timeline/record.ts';
import type { Step } from '../../domain/timeline/steps.ts';
import type { SandboxIndex } from '../../db/sandboxes.ts';
import type { DurableSnapshots } from '../../fleet/durable-snapshots.ts';
import { gather, hostsOf } from '../../fleet/gather.ts';
import type { Fleet } from '../../fleet/index.ts';
import type { ResolvedTemplate } from '../../store/catalog.ts';
import type { SandboxRecords, StepSearch } from '../../store/sandbox-records.ts';
import { sandboxNotFound, type SandboxReads } from './reads.ts';

export interface TimelineOptions {
  sandboxes: SandboxReads;
  index: SandboxIndex;
  fleet: Fleet;
  records: SandboxRecords;
  durable: DurableSnapshots;
  retention: Retention;
}

export interface Recorded extends Sandbox {
  /** In milliseconds. Infinity until its end. */
  endedAt: number;
  hasRecord: boolean;
  /** Whether its checkpoints may still be started. */
  hasCheckpoints: boolean;
}

/** What had not ended when its sandbox did counts as interrupted. */
function cutShort({ status }: Sandbox, record: SandboxRecord): SandboxRecord {
  if (status.state !== 'ended') return record;
  const interrupted = (step: Step): Step => (step.endedAt === undefined ? { ...step, cause: 'interrupted' } : step);
  return { ...record, steps: record.steps.map(interrupted) };
}

/** Reads what is recorded of a sandbox, also after its end. */
export class Timeline {
  readonly #options: TimelineOptions;

  constructor(options: TimelineOptions) {
    this.#options = options;
  }

  /** It is known for a while after its record has expired. */
  async find(id: string): Promise<Recorded | undefined> {
    const { sandboxes, index, retention } = this.#options;
    const sandbox = await sandboxes.lookUp(id);
    if (!sandbox) return undefined;
    const endedAt = sandbox.status.state === 'ended' ? ((await index.endTimes([id])).get(id) ?? 0) : Infinity;
    const until = keptUntil(retention, endedAt);
    const hasCheckpoints = sandbox.facts.checkpoints === true && Date.now() < until.checkpoints;
    return { ...sandbox, endedAt, hasRecord: Date.now() < until.record, hasCheckpoints };
  }

  async get(id: string): Promise<Recorded> {
    const sandbox = await this.find(id);
    if (!sandbox?.hasRecord) throw sandboxNotFound(id);
    return sandbox;
  }

  /** With what its hosts have yet to store. With `sample`, a running guest is sampled, and its host must answer. */
  async recordOf({ facts: { id }, status }: Sandbox, { sample = false } = {}): Promise<SandboxRecord> {
    const { fleet, records } = this.#options;
    const needed = sample && status.state === 'running' ? status.host : undefined;
    const pending = await gather(fleet, await hostsOf(fleet, status), 'pendingRecord', { id, sample }, needed);
    return applyEntries(await records.get(id), pending);
  }

  steps(sandbox: Recorded, record: SandboxRecord, first: number, last: number): Promise<Step[]> {
    return this.#options.records.steps(sandbox.facts.id, cutShort(sandbox, record), first, last);
  }

  failures(sandbox: Recorded, record: SandboxRecord, search: StepSearch): Promise<Step[]> {
    return this.#options.records.failures(sandbox.facts.id, cutShort(sandbox, record), search);
  }

  /** The checkpoint of a step, of the start (0), or the last that there is. */
  async checkpoint(sandbox: Recorded, step: number | 'newest'): Promise<SnapshotRef> {
    const { facts, status } = sandbox;
    const missing = (why: string): AenvError => {
      const name =
        step === 'newest' ? `The last checkpoint of ${facts.id}` : `Checkpoint ${checkpointName(facts.id, step)}`;
      return new AenvError('not-found', `${name} was not found: ${why}.`);
    };
    if (!facts.checkpoints) throw missing('that needs a sandbox with the metadata aenv.checkpoints=true');
    if (!sandbox.hasCheckpoints) throw missing("the sandbox's checkpoints have expired");
    const record = await this.recordOf(sandbox);
    if (step === 'newest' || step === 0) {
      const id = step === 0 ? record.start : record.newest?.snapshotId;
      if (id === undefined) throw missing('the sandbox did not start');
      return { id, host: status.host };
    }
    const [found] = await this.steps(sandbox, record, step, step);
    if (!found) throw missing(`the sandbox has ${record.stepCount} steps`);
    if (found.checkpoint) return { id: found.checkpoint, host: status.host };
    const before = checkpointName(facts.id, found.before ?? 0);
    throw missing(
      `that step ${found.cause ? 'was interrupted' : 'has not ended'}; the checkpoint before it is ${before}`,
    );
  }

  /** A checkpoint as a version of its sandbox's template. Undefined if the text is no checkpoint's name. */
  async resolve(team: Team, name: string): Promise<ResolvedTemplate | undefined> {
    const { sandboxId, step = 0 } = parseCheckpointName(name) ?? {};
    if (sandboxId === undefined) return undefined;
    const sandbox = await this.get(sandboxId);
    if (!owns(team, sandbox.facts)) throw sandboxNotFound(sandboxId);
    const snapshot = await this.checkpoint(sandbox, step);
    const manifest = await this.#options.durable.manifestOf(snapshot.id);
    if (!manifest) throw new AenvError('failed', `Checkpoint ${name} is missing from the store.`);
    const { resources, createdAt } = manifest;
    const { teamId, templateId: id, templateName } = sandbox.facts;
    return {
      template: {
        format: FORMAT,
        id,
        teamId,
        name: templateName,
        public: false,
        buildCount: 0,
        createdAt,
        updatedAt: createdAt,
        tags: [],
      },
      build: {
        id: derivedUuid(snapshot.id),
        snapshot,
        resources,
        sandboxId,
        sealedParams: sandbox.status.sealedParams,
        createdAt,
      },
    };
  }
}
