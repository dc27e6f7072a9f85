import { randomUUID } from 'node:crypto';
import { isDeepStrictEqual } from 'node:util';
import { Router } from 'express';
import pLimit from 'p-limit';
import { z } from 'zod';
import { AenvError } from '../../domain/errors.ts';
import { randomId } from '../../domain/ids.ts';
import { isId } from '../../domain/names.ts';
import { DEFAULT_TIMEOUT_SECONDS, TimeoutSeconds } from '../../domain/sandbox.ts';
import {
  type Build,
  DEFAULT_TAG,
  parseTemplateReference,
  qualifiedName,
  type Template,
} from '../../domain/template.ts';
import { isOfKind, templateIdOf, type TemplateKind } from '../../store/catalog.ts';
import { rollbackUpdate, snapshotUpdate } from '../../workflows/sandbox/messages.ts';
import { parse } from '../errors.ts';
import type { Services } from '../services.ts';
import { Paging, sendPage } from './paging.ts';

const PARALLEL_READS = 16;

export const TemplateName = z.string().transform((text, context) => {
  const reference = parseTemplateReference(text);
  if (!reference) context.addIssue('must be [namespace/]name[:tag], of letters, digits, "-" and "_"');
  return reference ?? z.NEVER;
});

const SnapshotBody = z.object({ name: TemplateName.nullish(), memory: z.boolean().nullish() });
const SnapshotQuery = Paging.extend({ sandboxID: z.string().optional(), name: z.string().optional() });

const RollbackBody = z.object({ snapshotID: z.string().min(1).max(512), timeout: TimeoutSeconds.nullish() });

interface Version {
  template: Template;
  tag: string;
  build: Build;
}

const snapshotNotFound = (text: string): AenvError => new AenvError('not-found', `Snapshot '${text}' was not found.`);

function snapshotView({ id, name }: Pick<Template, 'id' | 'name'>, tag: string): object {
  const snapshotID = `${name === undefined ? id : qualifiedName(name)}:${tag}`;
  return { snapshotID, names: name === undefined ? [] : [snapshotID] };
}

const versionsIn = (template: Template | undefined, kind: TemplateKind, onlyTag?: string): Version[] =>
  (template?.tags ?? []).flatMap(({ tag, build }) =>
    template && isOfKind(build, kind) && tag === (onlyTag ?? tag) ? { template, tag, build } : [],
  );

/** Users' snapshots, which are templates. */
export function snapshotRoutes({ catalog, durable, sandboxes, views }: Services): Router {
  async function find(text: string): Promise<{ template?: Template; tag?: string }> {
    const reference = parseTemplateReference(text);
    return { template: reference && (await catalog.find(reference.name)), tag: reference?.tag };
  }

  /** A template will do too. */
  async function buildOf(text: string): Promise<Build> {
    const reference = parseTemplateReference(text);
    const found = reference && (await catalog.resolve(reference));
    if (!found) throw snapshotNotFound(text);
    return found.build;
  }

  const describe = (versions: Version[]): Promise<object[]> =>
    pLimit(PARALLEL_READS).map(versions, async ({ template, tag, build }) => ({
      ...snapshotView(template, tag),
      sandboxID: build.sandboxId,
      createdAt: build.createdAt,
      ...(await durable.report(build.snapshot.id)),
    }));

  return Router()
    .post('/sandboxes/:id/snapshots', async (req, res) => {
      const { name: reference, memory } = parse(SnapshotBody, req.body);
      const { name, tag = DEFAULT_TAG } = reference ?? {};
      const templateId = name === undefined ? randomId() : templateIdOf(name);
      const request = { templateId, name, tag, buildId: randomUUID(), memory: memory ?? undefined };
      res.locals.unsafeToRetry = true;
      await sandboxes.send(req.params.id, snapshotUpdate, request);
      res.status(201).json(snapshotView({ id: templateId, name }, tag));
    })
    .get('/snapshots', async (req, res) => {
      const { sandboxID, name, limit, nextToken } = parse(SnapshotQuery, req.query);
      if (sandboxID && !isId(sandboxID)) return sendPage(res, [], undefined);
      const kind = sandboxID ? { sandboxId: sandboxID } : 'snapshots';
      if (name) {
        const { template, tag } = await find(name);
        return sendPage(
          res,
          await describe(versionsIn(template, kind, name.includes(':') ? tag : undefined)),
          undefined,
        );
      }
      const { templates, after } = await catalog.list(kind, { limit, after: nextToken });
      sendPage(res, await describe(templates.flatMap((template) => versionsIn(template, kind))), after);
    })
    .get('/snapshots/:reference', async (req, res) => {
      const { template, tag } = await find(req.params.reference);
      const [snapshot] = await describe(versionsIn(template, 'snapshots', tag));
      if (!snapshot) throw snapshotNotFound(req.params.reference);
      res.json(snapshot);
    })
    .post('/snapshots/:reference/retry', async (req, res) => {
      const { reference } = req.params;
      const { snapshot } = (await sandboxes.find(reference))?.status ?? (await buildOf(reference));
      if ((await durable.report(snapshot.id)).durability !== 'durable') await durable.persist(snapshot);
      res.status(202).json(await durable.report(snapshot.id));
    })
    .post('/sandboxes/:id/rollback', async (req, res) => {
      const { snapshotID: name, timeout } = parse(RollbackBody, req.body);
      const [{ facts }, { snapshot, resources }] = await Promise.all([sandboxes.get(req.params.id), buildOf(name)]);
      if (!isDeepStrictEqual(resources, facts.resources)) {
        throw new AenvError('invalid', 'snapshotID: is of a machine of another size; create a sandbox from it instead');
      }
      const request = { snapshot, name, timeoutSeconds: timeout ?? DEFAULT_TIMEOUT_SECONDS };
      res.json(views.connection(await sandboxes.send(facts.id, rollbackUpdate, request)));
    })
    .delete(['/templates/:reference', '/snapshots/:reference'], async (req, res) => {
      const text = String(req.params.reference);
      const { template, tag } = await find(text);
      // A tag names one version, and the template's other versions stay.
      const deleted = template && (await catalog.delete(template, text.includes(':') ? tag : undefined));
      if (!deleted) throw new AenvError('not-found', `Template or snapshot '${text}' was not found.`);
      res.sendStatus(204);
    });
}
