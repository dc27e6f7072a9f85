import { type WorkflowExecutionDescription, type WorkflowHandle, WorkflowNotFoundError } from '@temporalio/client';
import { defaultPayloadConverter } from '@temporalio/common';
import { z } from 'zod';
import { RegistryLogin } from '../../domain/builds/docker.ts';
import {
  DEFAULT_IMPORT_CONCURRENCY,
  ImportProgress,
  ImportView,
  MAX_IMPORT_CONCURRENCY,
  MAX_IMPORTED_IMAGES,
  nothingImported,
} from '../../domain/builds/import.ts';
import { AenvError } from '../../domain/errors.ts';
import { derivedId } from '../../domain/ids.ts';
import { formatImageReference, parseImageReference } from '../../domain/images/reference.ts';
import { detailsOf, sizeField } from '../../domain/labels.ts';
import { importWorkflowId, isId, SHARED_QUEUE } from '../../domain/names.ts';
import { ownerOf, owns, scopeOf, type Team, TeamId } from '../../domain/teams.ts';
import { within } from '../../temporal/deadline.ts';
import type { importImages } from '../../workflows/build/import.ts';
import { type Route, route } from '../http/route.ts';
import { requireFit } from '../sandboxes/quotas.ts';
import type { Services } from '../services.ts';
import { sealList } from './importer.ts';
import { TemplateSizeFields, templateSizeOf } from './schemas.ts';

const CALL_TIMEOUT_MS = 30_000;
/** Temporal takes no payload of over 2 MiB. */
const MAX_SEALED_BYTES = 1.75 * 2 ** 20;

const ImportRequest = TemplateSizeFields.extend({
  images: z.array(z.string().max(512)).min(1).max(MAX_IMPORTED_IMAGES),
  logins: z.record(z.string(), RegistryLogin).default({}).describe('By registry, such as docker.io'),
  concurrency: z.int().min(1).max(MAX_IMPORT_CONCURRENCY).default(DEFAULT_IMPORT_CONCURRENCY),
});

const Memo = z.object({ total: z.int(), teamId: TeamId.optional() });

/** Starting, watching and cancelling an import. */
export function importRoutes({ client, secret, storage }: Services): Route[] {
  async function withImport<T>(
    team: Team,
    id: string,
    call: (handle: WorkflowHandle<typeof importImages>, described: WorkflowExecutionDescription) => Promise<T>,
  ): Promise<T> {
    const notFound = new AenvError('not-found', `Import ${id.slice(0, 64)} was not found.`);
    if (!isId(id)) throw notFound;
    const handle = client.workflow.getHandle(importWorkflowId(id));
    return within(client, CALL_TIMEOUT_MS, async () => {
      const described = await handle.describe();
      if (!owns(team, Memo.parse(described.memo))) throw notFound;
      return call(handle, described);
    }).catch((error: unknown) => {
      throw error instanceof WorkflowNotFoundError ? notFound : error;
    });
  }

  const viewOf = (team: Team, importID: string): Promise<ImportView> =>
    withImport(team, importID, async (handle, { status, runId, memo, raw }) => {
      if (status.name === 'COMPLETED') {
        const result: unknown = await client.workflow.getHandle(handle.workflowId, runId).result();
        return { importID, state: 'finished', ...ImportProgress.parse(result) };
      }
      const heartbeat = raw.pendingActivities?.[0]?.heartbeatDetails?.payloads?.[0];
      const progress = heartbeat
        ? ImportProgress.parse(defaultPayloadConverter.fromPayload(heartbeat))
        : nothingImported(Memo.parse(memo).total);
      return { importID, state: status.name === 'RUNNING' ? 'running' : 'cancelled', ...progress };
    });

  return [
    route(
      'POST /imports',
      {
        summary:
          'Pull many images, each into its own template. The same images and size join an import that is running',
        body: ImportRequest,
        status: 202,
        answer: ImportView,
      },
      async ({ body: { images: given, logins, concurrency, ...fields }, caller: { team } }) => {
        const teamId = ownerOf(team);
        const images = [...new Set(given.map((image) => formatImageReference(parseImageReference(image))))];
        const [size, total] = [templateSizeOf(fields), images.length];
        requireFit(team, size);
        await storage.requireRoom(team);
        const sealedList = sealList(secret, { images, logins });
        if (sealedList.length > MAX_SEALED_BYTES)
          throw new AenvError('invalid', 'images: are too long together; split the list');
        const id = derivedId('import', JSON.stringify([images, size]), ...scopeOf({ teamId }));
        await within(client, CALL_TIMEOUT_MS, () =>
          client.workflow.start<typeof importImages>('importImages', {
            workflowId: importWorkflowId(id),
            workflowIdConflictPolicy: 'USE_EXISTING',
            taskQueue: SHARED_QUEUE,
            memo: { total, ...(teamId && { teamId }) },
            staticSummary: `Import ${total} images`,
            staticDetails: detailsOf({ 'First image': images[0], Size: sizeField(size), 'At once': concurrency }),
            args: [{ teamId, sealedList, total, size, concurrency }],
          }),
        );
        return viewOf(team, id);
      },
    ),

    route('GET /imports/{id}', { summary: "Give an import's progress", answer: ImportView }, ({ params, caller }) =>
      viewOf(caller.team, params.id),
    ),

    route(
      'DELETE /imports/{id}',
      { summary: 'Cancel an import. The pulls that are under way finish' },
      async ({ params, caller }) => {
        await withImport(caller.team, params.id, (handle) => handle.cancel());
      },
    ),
  ].flat();
}
