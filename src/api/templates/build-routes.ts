import { Router } from 'express';
import { z } from 'zod';
import { type BuildRecord, LOG_LEVELS, type LogEntry } from '../../domain/build.ts';
import { FilesHash, InspectRequest } from '../../domain/docker-build.ts';
import { AenvError } from '../../domain/errors.ts';
import { RegistryCredentials } from '../../domain/image-credentials.ts';
import { DEFAULT_TAG } from '../../domain/template.ts';
import { templateIdOf } from '../../store/catalog.ts';
import { parse, unsupported } from '../errors.ts';
import type { Services } from '../services.ts';
import { workOf } from './plans.ts';
import { BuildRequest, LogsQuery, sizeOf, StatusQuery } from './schemas.ts';
import { uploadUrl } from './uploads.ts';
import { namesOf, reasonView, recordOf } from './views.ts';

const atLeast = (level: LogEntry['level'] | undefined) => (entry: LogEntry) =>
  LOG_LEVELS.indexOf(entry.level) >= LOG_LEVELS.indexOf(level ?? 'debug');

/** Requesting, starting and watching a build. */
export function buildRoutes({ builds, images, catalog, secret }: Services): Router {
  async function findBuild({ id, buildId }: { id: string; buildId: string }): Promise<BuildRecord> {
    const record = z.uuid().safeParse(buildId).success ? await builds.records.get(buildId) : undefined;
    if (record && (record.templateId === id || record.name === id)) return builds.settled(record);
    const found = await catalog.resolve({ name: id, tag: buildId });
    if (found?.build.id === buildId) return recordOf(found.template, found.build);
    throw new AenvError('not-found', `Build '${buildId}' of template '${id}' was not found.`);
  }

  return Router()
    .post('/v3/templates', async (req, res) => {
      const body = parse(BuildRequest, req.body);
      const reference = body.name ?? body.alias;
      if (!reference) throw new AenvError('invalid', 'name: is required');
      const size = { ...sizeOf(body), minFreeMiB: body.minFreeDiskMb ?? undefined };
      if ((body.maxCpuCount ?? size.cpuCount) !== size.cpuCount) throw unsupported('A maxCpuCount other than cpuCount');
      if ((body.maxMemoryMB ?? size.memoryMiB) !== size.memoryMiB)
        throw unsupported('A maxMemoryMB other than memoryMB');

      const given = [...new Set([...(reference.tag ? [reference.tag] : []), ...(body.tags ?? [])])];
      const tags = given.length > 0 ? given : [DEFAULT_TAG];
      const existing = await catalog.find(reference.name);
      const name = existing?.name ?? reference.name;
      const templateId = existing?.id ?? templateIdOf(name);
      const { id } = await builds.request({ templateId, name, tags, size });
      res
        .status(202)
        .json({ templateID: templateId, buildID: id, public: existing?.public ?? false, tags, ...namesOf(name) });
    })
    .get('/templates/:id/files/:hash', async (req, res) => {
      const hash = parse(z.object({ hash: FilesHash }), req.params).hash;
      const present = (await builds.uploads.find(hash)) !== undefined;
      res.status(201).json({ present, url: uploadUrl(req, secret, hash) });
    })
    .post('/v2/templates/:id/builds/:buildId', async (req, res) => {
      const record = await findBuild(req.params);
      await builds.start(record, await workOf(req.body, catalog, secret));
      res.status(202).end();
    })
    .get('/templates/:id/builds/:buildId/status', async (req, res) => {
      const { logsOffset, limit, level } = parse(StatusQuery, req.query);
      // The record first: once it says that the build has ended, the log is whole.
      const record = await findBuild(req.params);
      const logId = record.leader ?? record.id;
      const logEntries = level
        ? (await builds.logs.read(logId)).filter(atLeast(level)).slice(logsOffset, logsOffset + limit)
        : await builds.logs.read(logId, logsOffset, limit);
      const { templateId: templateID, id: buildID, status } = record;
      res.json({ templateID, buildID, status, logs: [], logEntries, reason: reasonView(record) });
    })
    .get('/templates/:id/builds/:buildId/logs', async (req, res) => {
      const { cursor, limit, direction, level } = parse(LogsQuery, req.query);
      const record = await findBuild(req.params);
      const entries = (await builds.logs.read(record.leader ?? record.id)).filter(atLeast(level));
      const sign = direction === 'forward' ? 1 : -1;
      const logs = entries.filter(
        ({ timestamp }) => cursor === undefined || sign * (Date.parse(timestamp) - cursor) >= 0,
      );
      res.json({ logs: (sign > 0 ? logs : logs.reverse()).slice(0, limit) });
    })
    .post('/images/inspect', async (req, res) => {
      const { image, login } = parse(InspectRequest, req.body);
      res.json(await images.inspect(image, login && parse(RegistryCredentials, { type: 'registry', ...login })));
    });
}
