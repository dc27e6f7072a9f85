import { randomUUID } from 'node:crypto';
import { Router } from 'express';
import { z } from 'zod';
import { AenvError } from '../../domain/errors.ts';
import { randomId } from '../../domain/ids.ts';
import { isId } from '../../domain/names.ts';
import { DEFAULT_TAG, parseTemplateReference, qualifiedName, type Template } from '../../domain/template.ts';
import { isOfKind, templateIdOf, type TemplateKind } from '../../store/catalog.ts';
import { snapshotUpdate } from '../../workflows/sandbox/messages.ts';
import { parse } from '../errors.ts';
import type { Services } from '../services.ts';
import { Paging, sendPage } from './paging.ts';

export const TemplateName = z.string().transform((text, context) => {
  const reference = parseTemplateReference(text);
  if (!reference) context.addIssue('must be [namespace/]name[:tag], of letters, digits, "-" and "_"');
  return reference ?? z.NEVER;
});

const SnapshotBody = z.object({ name: TemplateName.nullish(), memory: z.boolean().nullish() });
const SnapshotQuery = Paging.extend({ sandboxID: z.string().optional(), name: z.string().optional() });

function snapshotView({ id, name }: Pick<Template, 'id' | 'name'>, tag: string): object {
  const snapshotID = `${name === undefined ? id : qualifiedName(name)}:${tag}`;
  return { snapshotID, names: name === undefined ? [] : [snapshotID] };
}

const snapshotsIn = (template: Template, kind: TemplateKind, onlyTag?: string): object[] =>
  template.tags
    .filter(({ tag, build }) => isOfKind(build, kind) && tag === (onlyTag ?? tag))
    .map(({ tag }) => snapshotView(template, tag));

/** Users' snapshots, which are templates. */
export function snapshotRoutes({ catalog, sandboxes }: Services): Router {
  async function find(text: string): Promise<{ template?: Template; tag?: string }> {
    const reference = parseTemplateReference(text);
    return { template: reference && (await catalog.find(reference.name)), tag: reference?.tag };
  }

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
          template ? snapshotsIn(template, kind, name.includes(':') ? tag : undefined) : [],
          undefined,
        );
      }
      const { templates, after } = await catalog.list(kind, { limit, after: nextToken });
      const snapshots = templates.flatMap((template) => snapshotsIn(template, kind));
      sendPage(res, snapshots, after);
    })
    .get('/snapshots/:reference', async (req, res) => {
      const { template, tag } = await find(req.params.reference);
      const [snapshot] = template ? snapshotsIn(template, 'snapshots', tag) : [];
      if (!snapshot) throw new AenvError('not-found', `Snapshot '${req.params.reference}' was not found.`);
      res.json(snapshot);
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
