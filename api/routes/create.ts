import { z } from 'zod';
import { AenvError, isKind } from '../../domain/errors.ts';
import { featuresOf } from '../../domain/hosts/placement.ts';
import { derivedId, randomId } from '../../domain/ids.ts';
import type { SnapshotRef } from '../../domain/manifest.ts';
import { DEFAULT_TIMEOUT_SECONDS, type SandboxFacts } from '../../domain/sandbox.ts';
import { metadataHashes } from '../../domain/metadata.ts';
import { sizeAsked, sizeRefusal } from '../../domain/sizes.ts';
import { ownerOf, scopeOf, type Team } from '../../domain/teams.ts';
import { parseCheckpointName } from '../../domain/timeline/checkpoints.ts';
import type { Reserve } from '../../fleet/placement.ts';
import { CodedError, parse, unsupported } from '../http/errors.ts';
import { type Call, type Route, route } from '../http/route.ts';
import { ttlFor } from '../sandboxes/quotas.ts';
import type { Services } from '../services.ts';
import { tellFallback } from '../templates/find.ts';
import { asItIs } from '../templates/images.ts';
import { sizeOf } from '../templates/schemas.ts';
import { type ExtensionFields, extensionOf } from './extension.ts';
import { isSet, networkOf } from './network.ts';
import {
  ColdBody,
  CreateBody,
  IdempotencyHeaders,
  LEGACY_TIMEOUT_SECONDS,
  MetadataOptions,
  wantedSize,
} from './sandbox-schemas.ts';
import { Connection } from './sandbox-views.ts';
import { mountsOf, refuseHiddenDrives } from './volume-mounts.ts';

function refuseUnsupported({ iam, mcp }: CreateBody): void {
  if (isSet(iam)) throw unsupported('iam: Workload identity');
  // It begins with the words that the SDKs use for a template without a gateway, which their callers look for.
  if (mcp !== undefined && mcp !== null) throw unsupported('Failed to start MCP gateway: the option mcp');
}

const NO_MAXIMUM = 'for other sizes, build a template with maxCpuCount and maxMemoryMB';

function onTimeoutOf({ autoPause, autoPauseMemory, autoResume }: CreateBody): SandboxFacts['onTimeout'] {
  if (autoResume?.enabled && autoPauseMemory === false) {
    throw new AenvError('invalid', 'autoResume: needs a pause that keeps memory');
  }
  if (autoPause) return autoPauseMemory === false ? 'pause-disk' : 'pause';
  if (autoPauseMemory === false) throw new AenvError('invalid', 'autoPauseMemory: needs autoPause');
  return 'kill';
}

/** The id that a key stands for. A try that no host took does not count, so that the client's retry can succeed. */
async function idOfKey(
  { sandboxes, secret }: Services,
  team: Team,
  key: string,
): Promise<{ id: string; exists: boolean }> {
  for (let attempt = 0; ; attempt++) {
    const id = derivedId(
      secret.token('create', [...scopeOf({ teamId: ownerOf(team) }), key].join(' ')),
      String(attempt),
    );
    const standing = await sandboxes.standing(id);
    if (standing !== 'refused') return { id, exists: standing === 'made' };
  }
}

/** Fails for a create that need not wait for its template: the index could not take it, or its team is full. */
async function requireChance(services: Services, team: Team, key: string | undefined): Promise<void> {
  if (team.quotas.maxSandboxes === undefined) return services.database.ping();
  await services.quotas.requireAnyRoom(team).catch(async (error: unknown) => {
    const isFull = isKind(error, 'exhausted');
    if (!isFull || key === undefined || !(await idOfKey(services, team, key)).exists) throw error;
  });
}

/** `begunAt` is when its call began, by `performance.now()`. */
export function noteStart({ load, stats }: Pick<Services, 'load' | 'stats'>, teamId: string, begunAt: number): void {
  load.noteStart(teamId);
  stats.noteStart(teamId, performance.now() - begunAt);
}

/** The routes that make sandboxes. With an idempotency key the id follows from it, so a repeat finds the first. */
export function createRoutes(services: Services): Route[] {
  const { images, quotas, sandboxes, secret, settings, starts, storage, timeline, views } = services;

  const create =
    (defaultTimeout: number, cold = false) =>
    async ({
      body,
      headers,
      caller,
      res,
    }: Call<never, unknown, z.infer<typeof IdempotencyHeaders>, CreateBody & ExtensionFields>) => {
      refuseUnsupported(body);
      const onTimeout = onTimeoutOf(body);
      const options = parse(z.object({ metadata: MetadataOptions }), { metadata: body.metadata ?? {} }).metadata;
      const begunAt = performance.now();
      const key = headers['idempotency-key'];
      const size = sizeOf(body);
      const drives = body.attachedDrives ?? [];
      const { team } = caller;
      const timeoutSeconds = ttlFor(team, body.timeout, defaultTimeout);
      // Before the first wait, because a client may hang up during a pull and its room must not stay reserved.
      const answered = new AbortController();
      res.once('close', () => answered.abort());
      const { ingress, egress } = await networkOf(services, body.network, body.allow_internet_access);
      const volumeMounts = await mountsOf(services, team, body.volumeMounts);
      const visible = services.catalogOf(caller);
      const [{ template, build }] = await Promise.all([
        cold
          ? images.ofImage(visible, body.templateID, size, drives)
          : timeline
              .resolve(caller.team, body.templateID)
              .then((checkpoint) => asItIs(checkpoint, drives) ?? images.find(visible, body.templateID, size, drives)),
        requireChance(services, team, key),
      ]);
      tellFallback(res, { template, build });
      const resources = { ...build.resources, ...sizeAsked(wantedSize(body), build.resources) };
      const refusal = sizeRefusal(resources, build.resources, build.maxSize, NO_MAXIMUM);
      if (refusal) throw new AenvError('invalid', refusal);
      refuseHiddenDrives(volumeMounts, resources.drives);
      if ((size.diskMiB ?? build.resources.diskMiB) !== build.resources.diskMiB) {
        throw unsupported("A diskSizeMB that is not the template's");
      }
      const { id, exists } = key === undefined ? { id: randomId(), exists: false } : await idOfKey(services, team, key);
      const { sealedParams, ...extension } = await extensionOf(services, team, body, { template, build });
      // Only a boot takes arguments, and an image's template has started nothing that one would lose.
      const boot = (cold && (extension.hasHooks ?? extension.kernelArguments !== undefined)) || undefined;
      const pooled = (build.sandboxId === undefined && !boot) || undefined;
      const reserveFor =
        ({ id: snapshotId }: SnapshotRef): Reserve =>
        (host) =>
          sandboxes.reserve(host, { id, snapshotId, resources, pooled, boot }, answered.signal);
      const asked: Omit<SandboxFacts, 'startedAt'> = {
        id,
        teamId: ownerOf(team),
        key: caller.key,
        templateId: template.id,
        templateName: template.name,
        buildId: build.id,
        source:
          build.sandboxId !== undefined && visible.owns(template)
            ? { sandboxId: build.sandboxId, step: parseCheckpointName(body.templateID)?.step }
            : undefined,
        resources,
        maxSize: build.maxSize,
        metadata: body.metadata ?? {},
        onTimeout,
        idleSeconds: options['aenv.idleSeconds'],
        checkpoints: (options['aenv.checkpoints'] ?? settings.checkpoints) || undefined,
        recordOutput: options['aenv.recordOutput'] || undefined,
        ingress,
        volumeMounts,
        ...extension,
        autoResumeSeconds: body.autoResume?.enabled
          ? Math.max(timeoutSeconds, ttlFor(team, undefined, DEFAULT_TIMEOUT_SECONDS))
          : undefined,
        unsecured: body.secure === false || undefined,
        // Keyed, because the body holds secrets that a plain hash would let a reader of the history guess.
        requestDigest: key && derivedId(secret.token('request', JSON.stringify(body))),
      };
      // No timer or checkpoint is ever refused for lack of room, so this is the time to ask.
      if (!exists && (onTimeout !== 'kill' || asked.checkpoints)) await storage.requireRoom(team);
      const reply = await quotas.reserving(team, exists ? [] : [{ id, ...resources }], async () => {
        const { host, snapshot } = exists
          ? { host: build.snapshot.host, snapshot: build.snapshot }
          : await starts.place(
              { template, build },
              { resources, ...featuresOf({ volumeMounts, sealedParams }) },
              reserveFor,
            );
        // A pull or a boot can outlast the client, and nobody would learn this sandbox's id.
        if (answered.signal.aborted && key === undefined) throw new AenvError('unavailable', 'The client has gone.');
        // The SDK repeats a POST after a 5xx, and without a key that would start a second sandbox.
        res.locals.unsafeToRetry = key === undefined;
        const endAt = new Date(Date.now() + timeoutSeconds * 1000).toISOString();
        return sandboxes.create({
          facts: { ...asked, origin: snapshot, startedAt: new Date().toISOString() },
          status: {
            revision: 0,
            state: 'starting',
            endAt,
            host,
            snapshot,
            egress,
            sealedParams,
            retentionSeconds: body.pausedRetentionSeconds ?? undefined,
          },
          metadataHashes: metadataHashes(asked.metadata),
          start: {
            timeoutSeconds,
            sealedEnv: isSet(body.envVars) ? secret.encrypt(body.envVars) : undefined,
            pooled,
            boot,
          },
        });
      });
      if (reply.facts.requestDigest !== asked.requestDigest) {
        throw new CodedError(
          'conflict',
          'idempotency_request_mismatch',
          'That Idempotency-Key had another body before.',
        );
      }
      if (!exists) noteStart(services, team.id, begunAt);
      return views.connection(reply);
    };

  const makes = { headers: IdempotencyHeaders, status: 201, answer: Connection };
  return [
    route(
      'POST /v2/sandboxes',
      { summary: 'Create a sandbox', body: CreateBody, ...makes },
      create(DEFAULT_TIMEOUT_SECONDS),
    ),

    route(
      'POST /sandboxes',
      {
        summary: `Create a sandbox, for ${LEGACY_TIMEOUT_SECONDS} s unless told otherwise`,
        body: CreateBody,
        ...makes,
      },
      create(LEGACY_TIMEOUT_SECONDS),
    ),

    route(
      'POST /sandboxes-cold',
      { summary: 'Create a sandbox from an image', body: ColdBody, ...makes },
      ({ body: { image, ...body }, ...call }) =>
        create(DEFAULT_TIMEOUT_SECONDS, true)({ ...call, body: { ...body, templateID: image } }),
    ),
  ].flat();
}
