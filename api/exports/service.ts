import { type Client, WorkflowNotFoundError } from '@temporalio/client';
import type { z } from 'zod';
import type { RegistryLogin } from '../../domain/builds/docker.ts';
import { AenvError } from '../../domain/errors.ts';
import type { Export, ExportInput } from '../../domain/exports.ts';
import { randomId } from '../../domain/ids.ts';
import { detailsOf, summaryOf } from '../../domain/labels.ts';
import { exportWorkflowId, SHARED_QUEUE } from '../../domain/names.ts';
import type { ClusterSecret } from '../../domain/secrets.ts';
import { ownerOf, type Team } from '../../domain/teams.ts';
import { EXPORT_CALL_MS, settledExport, type WatchedExport } from '../../fleet/exports.ts';
import type { Placement } from '../../fleet/placement.ts';
import type { ResolvedTemplate } from '../../store/catalog.ts';
import { Exports } from '../../store/exports.ts';
import type { ObjectStore } from '../../store/object-store.ts';
import { within } from '../../temporal/deadline.ts';
import { startUnlessStarted } from '../../temporal/open-workflows.ts';
import type { exportSnapshot } from '../../workflows/export.ts';
import type { TeamStorage } from '../storage.ts';

export interface ExportServiceOptions {
  client: Client;
  store: ObjectStore;
  secret: ClusterSecret;
  placement: Placement;
  storage: Pick<TeamStorage, 'requireRoom'>;
}

export interface ExportRequest extends Pick<Export, 'snapshotName' | 'image' | 'toArchive' | 'force'> {
  logins: Record<string, z.infer<typeof RegistryLogin>>;
}

/** The API server's side of the export workflow. */
export class ExportService {
  readonly records: Exports;
  readonly #options: ExportServiceOptions;

  constructor(options: ExportServiceOptions) {
    this.records = new Exports(options.store);
    this.#options = options;
  }

  /** A request for what a running export is doing joins that. */
  async start(
    team: Team,
    { template, build }: ResolvedTemplate,
    { logins, ...request }: ExportRequest,
  ): Promise<WatchedExport> {
    const { secret, placement, storage } = this.#options;
    const { snapshot, resources, sandboxId } = build;
    if (request.toArchive) await storage.requireRoom(team);
    // A template's disk is whole, so any host can boot it to replay its journal.
    const need = { resources, snapshot, boot: sandboxId === undefined || undefined };
    const host = await placement.require(need);
    // Those that have died give up their places.
    await this.list(team);
    const record = await this.records.add(team.id, {
      ...request,
      id: randomId(),
      snapshot,
      templateId: template.id,
      maxBytes: team.quotas.maxStoredBytes,
      sealedLogins: secret.encrypt(logins),
      state: 'running',
      createdAt: new Date().toISOString(),
    });
    await this.#run(record, { id: record.id, teamId: ownerOf(team), host, need });
    return this.#settled(team, record);
  }

  /** The newest first. */
  async list(team: Team): Promise<WatchedExport[]> {
    return Promise.all((await this.records.list(team.id)).reverse().map((each) => this.#settled(team, each)));
  }

  async get(team: Team, id: string): Promise<WatchedExport> {
    const record = await this.records.find(team.id, id);
    if (!record) throw new AenvError('not-found', `Export ${id.slice(0, 64)} was not found.`);
    return this.#settled(team, record);
  }

  async cancelOrRemove(team: Team, id: string): Promise<void> {
    const { client } = this.#options;
    const record = await this.get(team, id);
    if (record.state !== 'running') return this.records.remove(team.id, record);
    try {
      await within(client, EXPORT_CALL_MS, () => client.workflow.getHandle(exportWorkflowId(id)).cancel());
    } catch (error) {
      if (!(error instanceof WorkflowNotFoundError)) throw error;
      // Should it start after all, it finds that it has ended.
      await this.records.end(team.id, id, { state: 'cancelled' });
    }
  }

  #settled(team: Team, record: Export): Promise<WatchedExport> {
    return settledExport(this.#options.client, this.records, team.id, record);
  }

  /** Safe to repeat, so a request that is sent again makes up for an API server that died just before this. */
  async #run({ id, snapshotName, snapshot, image, toArchive }: Export, input: ExportInput): Promise<void> {
    const { client } = this.#options;
    await startUnlessStarted(client, EXPORT_CALL_MS, () =>
      client.workflow.start<typeof exportSnapshot>('exportSnapshot', {
        workflowId: exportWorkflowId(id),
        workflowIdReusePolicy: 'REJECT_DUPLICATE',
        workflowExecutionTimeout: '1 day',
        taskQueue: SHARED_QUEUE,
        staticSummary: summaryOf('Export', snapshotName),
        staticDetails: detailsOf({
          Snapshot: snapshot.id,
          Image: image,
          To: toArchive ? 'an archive' : 'its registry',
        }),
        args: [input],
      }),
    );
  }
}
