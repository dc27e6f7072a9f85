import { z } from 'zod';
import { layersOf } from '../../domain/manifest.ts';
import { TemplateVersion } from '../../domain/template.ts';
import { inParallel } from '../../util/streams.ts';
import { type Route, route } from '../http/route.ts';
import { paged, Paging } from '../routes/paging.ts';
import type { Services } from '../services.ts';
import { findTemplate } from './find.ts';

const VersionsQuery = Paging.extend({ nextToken: z.string().max(128).optional() });

export const versionRoutes = ({ catalogOf, durable }: Services): Route[] =>
  route(
    'GET /templates/{id}/versions',
    {
      summary: 'List what each tag of a template or a snapshot names, with its size and durability',
      query: VersionsQuery,
      answer: z.array(TemplateVersion),
      paged: true,
    },
    async ({ params, query: { limit, nextToken = '' }, caller, res }) => {
      const visible = catalogOf(caller);
      const template = await findTemplate(visible, params.id);
      const rest = template.tags.filter(({ tag }) => tag >= nextToken).sort((a, b) => (a.tag < b.tag ? -1 : 1));
      const versions = await inParallel(rest.slice(0, limit), async ({ tag, build }) => {
        const { id: buildID, createdAt, source, sandboxId, resources, snapshot } = build;
        const report = await durable.report(snapshot.id);
        const manifest = report.durability === 'durable' ? await durable.manifestOf(snapshot.id) : undefined;
        return {
          tag,
          buildID,
          createdAt,
          source,
          sandboxID: visible.owns(template) ? sandboxId : undefined,
          cpuCount: resources.cpuCount,
          memoryMB: resources.memoryMiB,
          diskSizeMB: resources.diskMiB,
          storedBytes: manifest && layersOf(manifest).reduce((sum, { bytes = 0 }) => sum + bytes, 0),
          ...report,
        };
      });
      return paged(res, versions, rest[limit]?.tag);
    },
  );
