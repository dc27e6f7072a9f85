import type { Response } from 'express';
import { AenvError } from '../../domain/errors.ts';
import { FALLBACK_HEADER, parseTemplateReference, type Template } from '../../domain/template.ts';
import type { Catalog, ResolvedTemplate } from '../../store/catalog.ts';
import type { Timeline } from '../sandboxes/timeline.ts';
import type { TeamCatalog } from './team-catalog.ts';

export const templateNotFound = (text: string): AenvError =>
  new AenvError('not-found', `Template '${text}' was not found.`);

/** For a call that acts on what a name stands for. */
export function tellFallback(res: Response, { template, build }: ResolvedTemplate): void {
  const fallback = template.tags.find((entry) => entry.build === build)?.fallback;
  if (fallback) res.set(FALLBACK_HEADER, fallback.message);
}

export async function findTemplate(visible: TeamCatalog, text: string): Promise<Template> {
  const reference = parseTemplateReference(text);
  const template = reference && (await visible.find(reference.name));
  if (!template) throw templateNotFound(text);
  return template;
}

/** A tag names one version, and the template's other versions stay. Without one, all of them go. */
export async function deleteVersions(catalog: Catalog, visible: TeamCatalog, text: string): Promise<void> {
  const reference = parseTemplateReference(text);
  const template = reference && (await visible.find(reference.name));
  if (template) visible.requireChangeable(template);
  const deleted = template && (await catalog.delete(template, text.includes(':') ? reference.tag : undefined));
  if (!deleted) throw new AenvError('not-found', `Template or snapshot '${text}' was not found.`);
}

export const snapshotNotFound = (text: string): AenvError =>
  new AenvError('not-found', `Snapshot '${text}' was not found.`);

/** A template or a checkpoint will do too. */
export async function resolveSnapshot(
  timeline: Timeline,
  visible: TeamCatalog,
  text: string,
): Promise<ResolvedTemplate> {
  const reference = parseTemplateReference(text);
  const found = (await timeline.resolve(visible.team, text)) ?? (reference && (await visible.resolve(reference)));
  if (!found) throw snapshotNotFound(text);
  return found;
}
