import { type Client, WorkflowFailedError, WorkflowNotFoundError } from '@temporalio/client';
import { type BuildOutcome, type BuildRecord, hasEnded } from '../domain/builds/record.ts';
import { AenvError } from '../domain/errors.ts';
import { Size } from '../domain/machine.ts';
import { buildWorkflowId } from '../domain/names.ts';
import type { ClusterSecret } from '../domain/secrets.ts';
import type { BuildLogs } from '../store/build-logs.ts';
import type { Builds } from '../store/builds.ts';
import type { Catalog } from '../store/catalog.ts';
import { isWorkflowOpen } from '../temporal/open-workflows.ts';
import { activity } from './define.ts';

const SHOWN_OUTPUT_LINES = 20;

export interface BuildRecordActivities {
  /** Returns the build that does the work: this one, or an identical one that is under way. */
  claimBuild(request: { buildId: string; digests: string[] }): Promise<string>;
  /** Returns nothing if that build was interrupted. */
  awaitBuild(request: { buildId: string }): Promise<BuildOutcome | undefined>;
  awaitWorkflow(request: { workflowId: string }): Promise<void>;
  endBuild(request: { buildId: string; outcome: BuildOutcome }): Promise<void>;
}

export interface BuildRecordOptions {
  client: Client;
  builds: Builds;
  logs: BuildLogs;
  catalog: Catalog;
  secret: ClusterSecret;
}

export function createBuildRecordActivities(options: BuildRecordOptions): BuildRecordActivities {
  const { client, builds, logs, catalog, secret } = options;

  async function untilClosed(workflowId: string, signal: AbortSignal): Promise<void> {
    try {
      await client.withAbortSignal(signal, () => client.workflow.getHandle(workflowId).result());
    } catch (error) {
      if (!(error instanceof WorkflowFailedError || error instanceof WorkflowNotFoundError)) throw error;
    }
  }

  async function end(record: BuildRecord, outcome: BuildOutcome): Promise<Partial<BuildRecord>> {
    const { id, teamId, templateId, name, tags, leader, source, digest, createdAt: requestedAt } = record;
    if ('failure' in outcome) {
      const last = await logs.tail(leader ?? id, SHOWN_OUTPUT_LINES);
      return { status: 'error', ...outcome, output: last.filter(({ step }) => step === outcome.failure.step) };
    }
    if (record.bootOf) {
      const { snapshot, resources } = outcome.product;
      await catalog.addBoot(templateId, record.bootOf, { snapshot, size: Size.parse(resources) });
      return { status: 'ready', ...outcome };
    }
    const { start } = await builds.plan(id);
    const sealedStart = Object.keys(start).length > 0 ? secret.encrypt(start) : undefined;
    const build = {
      id,
      ...outcome.product,
      maxSize: record.size.max,
      source,
      digest,
      sealedStart,
      requestedAt,
      createdAt: new Date().toISOString(),
    };
    await catalog.publish({ teamId, templateId, name, tags, build, keepNewer: true, public: record.public });
    return { status: 'ready', ...outcome };
  }

  return {
    claimBuild: activity(async ({ buildId, digests }) => {
      const record = await builds.require(buildId);
      // It has lost its place in its team's quota.
      if (hasEnded(record)) throw new AenvError('conflict', `Build ${buildId} has ended; start a new one.`);
      const { uploads: _differ, ...plan } = await builds.plan(buildId);
      const recipe = secret.token('build-recipe', JSON.stringify([plan, digests]));
      const leader = await builds.claim(recipe, buildId, (id) => isWorkflowOpen(client, buildWorkflowId(id)));
      const digest = record.source === undefined ? undefined : digests[0];
      await builds.update(buildId, { digest, leader: leader === buildId ? undefined : leader });
      return leader;
    }),

    awaitBuild: activity(async ({ buildId }, { cancellationSignal }) => {
      await untilClosed(buildWorkflowId(buildId), cancellationSignal);
      const { product, failure } = (await builds.get(buildId)) ?? {};
      if (product) return { product };
      return failure && !failure.interrupted ? { failure } : undefined;
    }),

    awaitWorkflow: activity(({ workflowId }, { cancellationSignal }) => untilClosed(workflowId, cancellationSignal)),

    endBuild: activity(async ({ buildId, outcome }) => {
      const record = await builds.require(buildId);
      await builds.update(buildId, hasEnded(record) ? { status: record.status } : await end(record, outcome));
      // A delete that came after the first read may have been over before the name was published.
      if ((await builds.get(buildId))?.failure?.deleted) await catalog.withdraw(record.templateId, buildId);
    }),
  };
}
