import { randomUUID } from 'node:crypto';
import { type Client, WorkflowNotFoundError } from '@temporalio/client';
import { LRUCache } from 'lru-cache';
import type { Admission } from '../../domain/builds/admissions.ts';
import type { BuildSecrets } from '../../domain/builds/mounts.ts';
import {
  type BuildPlan,
  filesHashesOf,
  needOf,
  outlineDrives,
  outlineOf,
  type StageOutline,
} from '../../domain/builds/plan.ts';
import {
  type BuildFailure,
  type BuildProduct,
  type BuildRecord,
  type BuildSize,
  hasEnded,
  START_WITHIN_MS,
} from '../../domain/builds/record.ts';
import { AenvError } from '../../domain/errors.ts';
import { detailsOf, type Labels, sizeField, summaryOf } from '../../domain/labels.ts';
import { buildWorkflowId, SHARED_QUEUE } from '../../domain/names.ts';
import { FORMAT } from '../../domain/record.ts';
import type { ClusterSecret } from '../../domain/secrets.ts';
import { type Team, teamIdOf } from '../../domain/teams.ts';
import type { Placement } from '../../fleet/placement.ts';
import { BuildLogs } from '../../store/build-logs.ts';
import { Builds } from '../../store/builds.ts';
import type { ObjectStore } from '../../store/object-store.ts';
import { DamagedRecord } from '../../store/records.ts';
import { Uploads } from '../../store/uploads.ts';
import { within } from '../../temporal/deadline.ts';
import { isWorkflowOpen, startUnlessStarted } from '../../temporal/open-workflows.ts';
import { messageOf } from '../../util/errors.ts';
import type { buildTemplate } from '../../workflows/build/workflow.ts';
import type { Keyring } from '../http/keyring.ts';
import { requireFit } from '../sandboxes/quotas.ts';
import type { TeamStorage } from '../storage.ts';
import { BuildQuota } from './build-quota.ts';

const CALL_TIMEOUT_MS = 30_000;
/** Clients poll five times a second, so Temporal is not asked each time whether the workflow is still there. */
const CHECK_MS = 3_000;
const MAX_CHECKED = 10_000;
/** How long a build that has no workflow yet keeps its place in the quota. */
export const ADMISSION_MS = CALL_TIMEOUT_MS + 10_000;

export type Work = Omit<BuildPlan, 'teamId' | 'size' | 'secretsOf'> & { secrets?: BuildSecrets };

export interface BuildServiceOptions {
  client: Client;
  store: ObjectStore;
  secret: ClusterSecret;
  placement: Placement;
  keyring: Pick<Keyring, 'team'>;
  storage: Pick<TeamStorage, 'requireRoom'>;
}

const interruption = (message: string): BuildFailure => ({ kind: 'conflict', message, interrupted: true });

function buildLabels({ name, tags, templateId, source, size, bootOf }: BuildRecord, stages: StageOutline[]): Labels {
  const images = stages.flatMap(({ from }) => ('image' in from ? from.image : []));
  const parents = stages.flatMap(({ from }) => ('template' in from ? from.template : []));
  return {
    staticSummary: summaryOf(bootOf ? 'Boot' : 'Build', name),
    staticDetails: detailsOf({
      Template: name,
      Tags: tags.join(', '),
      'Template id': templateId,
      Image: source ?? (images.join(', ') || undefined),
      'From template': parents.join(', ') || undefined,
      Steps: stages.flatMap(({ steps }) => steps).length,
      Size: sizeField(size),
    }),
  };
}

/** The API server's side of the build workflow. */
export class BuildService {
  readonly records: Builds;
  readonly logs: BuildLogs;
  readonly uploads: Uploads;
  readonly quota: BuildQuota;
  readonly #client: Client;
  readonly #placement: Placement;
  readonly #keyring: BuildServiceOptions['keyring'];
  readonly #storage: BuildServiceOptions['storage'];
  readonly #checkedLately = new LRUCache<string, true>({ max: MAX_CHECKED, ttl: CHECK_MS });

  constructor({ client, store, secret, placement, keyring, storage }: BuildServiceOptions) {
    this.records = new Builds(store, secret);
    this.logs = new BuildLogs(store);
    this.uploads = new Uploads(store);
    this.quota = new BuildQuota(store, (admission) => this.#holdsPlace(admission));
    this.#client = client;
    this.#placement = placement;
    this.#keyring = keyring;
    this.#storage = storage;
  }

  /** Refuses a build that the team's quotas would not let start now, before its client uploads anything. */
  async requireRoom(team: Team, size: BuildSize): Promise<void> {
    requireFit(team, size);
    await Promise.all([this.#storage.requireRoom(team), this.quota.requireRoom(team)]);
  }

  async request(
    request: Pick<BuildRecord, 'teamId' | 'templateId' | 'name' | 'tags' | 'public' | 'size' | 'source' | 'bootOf'>,
  ): Promise<BuildRecord> {
    const now = new Date().toISOString();
    const record: BuildRecord = {
      format: FORMAT,
      id: randomUUID(),
      ...request,
      status: 'waiting',
      createdAt: now,
      updatedAt: now,
    };
    await this.records.create(record);
    return record;
  }

  /** Safe to repeat with the same work. Builds with the same `slot` take one place in their team's quota. */
  async start(record: BuildRecord, { secrets, ...work }: Work, slot?: string): Promise<void> {
    const { id: buildId, teamId, templateId, size } = record;
    if (hasEnded(record)) throw new AenvError('conflict', `Build ${buildId} has ended; request a new one.`);
    // A boot is part of a create, by whichever team.
    const team = record.status === 'waiting' && !record.bootOf && (await this.#keyring.team(teamIdOf(record)));
    if (team) {
      requireFit(team, size);
      await this.#storage.requireRoom(team);
    }
    const plan = { ...work, teamId, size, secretsOf: secrets && buildId };
    const stages = outlineOf(plan);
    const uploads = await this.#uploadsOf(plan);
    const vmm = work.boot?.vmm;
    const host = await this.#placement.require(needOf({ stages, size, vmm }));
    if (team) await this.quota.admit(team, buildId, slot);
    if (!(await this.records.savePlan(buildId, { ...plan, uploads }))) {
      throw new AenvError('conflict', `Build ${buildId} was started with other steps; request a new one.`);
    }
    if (secrets) await this.records.saveSecrets(buildId, secrets);
    await startUnlessStarted(this.#client, CALL_TIMEOUT_MS, () =>
      this.#client.workflow.start<typeof buildTemplate>('buildTemplate', {
        workflowId: buildWorkflowId(buildId),
        workflowIdReusePolicy: 'REJECT_DUPLICATE',
        taskQueue: SHARED_QUEUE,
        ...buildLabels(record, stages),
        args: [{ buildId, templateId, host, stages, drives: outlineDrives(plan), size, vmm }],
      }),
    );
    await this.records.update(buildId, { status: 'building' });
  }

  /** Resolves when the build has named its template, and rejects with the reason if it fails. */
  finished(buildId: string, signal?: AbortSignal): Promise<BuildProduct> {
    const handle = this.#client.workflow.getHandle<typeof buildTemplate>(buildWorkflowId(buildId));
    return signal ? this.#client.withAbortSignal(signal, () => handle.result()) : handle.result();
  }

  async cancel({ id }: BuildRecord): Promise<void> {
    // First, so that the build cannot name its template whatever the workflow is doing.
    await this.fail(id, { ...interruption('The template was deleted.'), deleted: true });
    try {
      const handle = this.#client.workflow.getHandle(buildWorkflowId(id));
      await within(this.#client, CALL_TIMEOUT_MS, () => handle.cancel());
    } catch (error) {
      if (!(error instanceof WorkflowNotFoundError)) throw error;
    }
  }

  fail(buildId: string, failure: BuildFailure): Promise<void> {
    return this.records.update(buildId, { status: 'error', failure });
  }

  /** Ends a build that did not start and that no client knows of, so none will start it again. Throws `error`. */
  async giveUp({ id }: BuildRecord, error: unknown): Promise<never> {
    const kind = error instanceof AenvError ? error.kind : 'failed';
    await this.fail(id, { kind, message: messageOf(error), interrupted: true });
    throw error;
  }

  /** Undefined also if the template is another team's. */
  async latest(templateId: string, teamId: string | undefined): Promise<BuildRecord | undefined> {
    for await (const { record } of this.records.of(templateId)) {
      return record.teamId === teamId ? this.settled(record) : undefined;
    }
    return undefined;
  }

  /** The record, ended if nothing else will end it: its client has gone, or an operator terminated its workflow. */
  async settled(record: BuildRecord): Promise<BuildRecord> {
    const { id, status, createdAt } = record;
    if (status === 'waiting' && Date.now() > Date.parse(createdAt) + START_WITHIN_MS) {
      await this.fail(id, interruption('The build was never started.'));
    } else if (status === 'building' && !(await this.#mayBeRunning(id))) {
      await this.fail(id, interruption("The build's workflow was terminated; build again."));
    } else {
      return record;
    }
    return this.records.require(id);
  }

  async #holdsPlace({ buildId, admittedAt }: Admission): Promise<boolean> {
    let record: BuildRecord | undefined;
    try {
      record = await this.records.get(buildId);
    } catch (error) {
      if (error instanceof DamagedRecord) return this.#mayBeRunning(buildId);
      throw error;
    }
    if (!record || hasEnded(await this.settled(record))) return false;
    if (record.status === 'building' || Date.now() < admittedAt + ADMISSION_MS) return true;
    if (await this.#mayBeRunning(buildId)) return true;
    // Its API server has died. If that was only slow, its workflow finds the build ended, and does nothing.
    await this.fail(buildId, interruption('The build was never started.'));
    return false;
  }

  async #mayBeRunning(id: string): Promise<boolean> {
    if (this.#checkedLately.has(id)) return true;
    this.#checkedLately.set(id, true);
    return isWorkflowOpen(this.#client, buildWorkflowId(id)).catch(() => true);
  }

  async #uploadsOf(plan: BuildPlan): Promise<Record<string, string>> {
    const find = async (hash: string): Promise<[string, string]> => {
      const uploadId = await this.uploads.find(hash, plan.teamId);
      if (uploadId === undefined) throw new AenvError('invalid', `The files ${hash} have not been uploaded.`);
      return [hash, uploadId];
    };
    return Object.fromEntries(await Promise.all(filesHashesOf(plan).map(find)));
  }
}
