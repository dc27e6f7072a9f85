import { type Request, type Response, Router } from 'express';
import { AenvError } from '../../domain/errors.ts';
import { derivedId, randomId } from '../../domain/ids.ts';
import type { Resources } from '../../domain/machine.ts';
import { DEFAULT_TIMEOUT_SECONDS, type SandboxFacts } from '../../domain/sandbox.ts';
import { forkUpdate } from '../../workflows/sandbox/messages.ts';
import { CodedError, errorBody, parse, unsupported } from '../errors.ts';
import { metadataHashes } from '../listing.ts';
import type { Services } from '../services.ts';
import { ColdBody, SizeFields, sizeOf } from '../templates/schemas.ts';
import { isSet, networkOf } from './network.ts';
import { CreateBody, ForkBody, IdempotencyHeaders, IdleMetadata, type Size } from './sandbox-schemas.ts';

/** E2B's default on the routes from before `/v2`. */
export const LEGACY_TIMEOUT_SECONDS = 15;

function refuseUnsupported(body: CreateBody): void {
  const asked = {
    pausedRetentionSeconds: isSet(body.pausedRetentionSeconds),
    volumeMounts: isSet(body.volumeMounts),
    iam: isSet(body.iam),
    mcp: body.mcp !== undefined && body.mcp !== null,
  };
  const option = Object.entries(asked).find(([, wanted]) => wanted)?.[0];
  if (option) throw unsupported(option);
}

export function refuseResize({ cpuCount, memoryMB }: Size, resources: Resources): void {
  if ((cpuCount ?? resources.cpuCount) !== resources.cpuCount)
    throw unsupported("A cpuCount that is not the template's");
  if ((memoryMB ?? resources.memoryMiB) !== resources.memoryMiB)
    throw unsupported("A memoryMB that is not the template's");
}

function onTimeoutOf({ autoPause, autoPauseMemory, autoResume }: CreateBody): SandboxFacts['onTimeout'] {
  if (autoResume?.enabled && autoPauseMemory === false) {
    throw new AenvError('invalid', 'autoResume: needs a pause that keeps memory');
  }
  if (autoPause) return autoPauseMemory === false ? 'pause-disk' : 'pause';
  if (autoPauseMemory === false) throw new AenvError('invalid', 'autoPauseMemory: needs autoPause');
  return 'kill';
}

const idempotencyKeyOf = (req: Request): string | undefined =>
  parse(IdempotencyHeaders, req.headers)['idempotency-key'];

/** The id that a key stands for. A try that no host took does not count, so that the client's retry can succeed. */
async function idOfKey({ sandboxes, secret }: Services, key: string): Promise<{ id: string; exists: boolean }> {
  for (let attempt = 0; ; attempt++) {
    const id = derivedId(secret.token('create', key), String(attempt));
    const standing = await sandboxes.standing(id);
    if (standing !== 'refused') return { id, exists: standing === 'made' };
  }
}

/** The routes that make sandboxes. With an idempotency key the new ids follow from it, so a repeat finds the first. */
export function createRoutes(services: Services): Router {
  const { images, placement, sandboxes, secret, views, logger } = services;

  const create =
    (defaultTimeout: number, cold = false) =>
    async (req: Request, res: Response) => {
      const body = parse(CreateBody, cold ? { ...req.body, templateID: parse(ColdBody, req.body).image } : req.body);
      refuseUnsupported(body);
      const onTimeout = onTimeoutOf(body);
      const idleSeconds = parse(IdleMetadata, { metadata: body.metadata ?? {} }).metadata['aenv.idleSeconds'];
      const { ingress, egress } = networkOf(body);
      const key = idempotencyKeyOf(req);
      const size = sizeOf(parse(SizeFields, req.body));
      const { template, build } = await (cold
        ? images.ofImage(body.templateID, size)
        : images.find(body.templateID, size));
      refuseResize(body, build.resources);
      if ((size.diskMiB ?? build.resources.diskMiB) !== build.resources.diskMiB) {
        throw unsupported("A diskSizeMB that is not the template's");
      }
      const timeoutSeconds = body.timeout ?? defaultTimeout;
      const { id, exists } = key === undefined ? { id: randomId(), exists: false } : await idOfKey(services, key);
      const { snapshot, resources } = build;
      const host = exists ? snapshot.host : await placement.require({ snapshot, resources });
      // The SDK repeats a POST after a 5xx, and without a key that would start a second sandbox.
      res.locals.unsafeToRetry = key === undefined;
      const facts: SandboxFacts = {
        id,
        templateId: template.id,
        templateName: template.name,
        startedAt: new Date().toISOString(),
        resources,
        metadata: body.metadata ?? {},
        onTimeout,
        idleSeconds,
        ingress,
        autoResumeSeconds: body.autoResume?.enabled ? Math.max(timeoutSeconds, DEFAULT_TIMEOUT_SECONDS) : undefined,
        unsecured: body.secure === false || undefined,
        // Keyed, because the body holds secrets that a plain hash would let a reader of the history guess.
        requestDigest: key && derivedId(secret.token('request', JSON.stringify(body))),
      };
      const endAt = new Date(Date.now() + timeoutSeconds * 1000).toISOString();
      const reply = await sandboxes.create({
        facts,
        status: { revision: 0, state: 'starting', endAt, host, snapshot, egress },
        metadataHashes: metadataHashes(facts.metadata),
        start: {
          timeoutSeconds,
          sealedEnv: isSet(body.envVars) ? secret.seal(body.envVars) : undefined,
          pooled: build.sandboxId === undefined || undefined,
        },
      });
      if (reply.facts.requestDigest !== facts.requestDigest) {
        throw new CodedError(
          'conflict',
          'idempotency_request_mismatch',
          'That Idempotency-Key had another body before.',
        );
      }
      res.status(201).json(views.connection(reply));
    };

  return Router()
    .post('/v2/sandboxes', create(DEFAULT_TIMEOUT_SECONDS))
    .post('/sandboxes', create(LEGACY_TIMEOUT_SECONDS))
    .post('/sandboxes-cold', create(DEFAULT_TIMEOUT_SECONDS, true))
    .post('/sandboxes/:id/fork', async (req, res) => {
      const { id } = req.params;
      const { count, timeout } = parse(ForkBody, req.body);
      const key = idempotencyKeyOf(req);
      res.locals.unsafeToRetry = key === undefined;
      const requestId =
        key === undefined ? randomId() : derivedId(secret.token('fork', key), id, `${count ?? 1} ${timeout}`);
      const children = Array.from({ length: count ?? 1 }, (_, index) => derivedId(requestId, String(index)));
      await sandboxes.send(id, forkUpdate, { children, timeoutSeconds: timeout ?? DEFAULT_TIMEOUT_SECONDS }, requestId);
      const results = children.map((child) =>
        sandboxes.started(child).then(
          (reply) => ({ sandbox: views.connection(reply) }),
          (error: unknown) => ({ error: errorBody(error, logger) }),
        ),
      );
      res.status(201).json(await Promise.all(results));
    });
}
