import type { Response } from 'express';
import { z } from 'zod';
import { domainOf } from '../../config/domain-names.ts';
import type { Caller } from '../../domain/teams.ts';
import { DEFAULT_SIZE_MB, MAX_SIZE_MB, VolumeView, VolumeWithToken } from '../../domain/volume-records.ts';
import { VolumeName } from '../../domain/volumes.ts';
import { unsupported } from '../http/errors.ts';
import { type Route, route } from '../http/route.ts';
import type { Services } from '../services.ts';
import { tokenFor } from './tokens.ts';

/** AgentENV's, whose volumes are block devices. */
const NOT_SUPPORTED = {
  mode: 'mode: Any number of sandboxes may write, and a mount can be readOnly. A mode for the volume itself',
  fromVolume: 'fromVolume: Cloning a volume',
  image: 'image: Filling a volume from an image',
};

const Refused = z.unknown().optional().describe('Not supported');

const NewVolume = z.object({
  name: VolumeName,
  sizeMB: z
    .int()
    .min(1)
    .max(MAX_SIZE_MB)
    .nullish()
    .describe(`The most that it may hold. By default ${DEFAULT_SIZE_MB}`),
  mode: Refused,
  fromVolume: Refused,
  image: Refused,
});

/** E2B's control routes. `{id}` may also be a name. */
export function volumeRoutes(services: Services): Route[] {
  const { volumes, settings } = services;

  /** Without `domain`, a client would send its token and its data to E2B's own. */
  function withToken(view: VolumeView, caller: Caller, res: Response): VolumeWithToken {
    res.set('Cache-Control', 'no-store');
    return { ...view, token: tokenFor(services, caller, view.volumeID), domain: domainOf(settings) };
  }

  return [
    route(
      'POST /volumes',
      { summary: 'Create a volume', audited: true, body: NewVolume, status: 201, answer: VolumeWithToken },
      async ({ body, caller, res }) => {
        for (const field of ['mode', 'fromVolume', 'image'] as const) {
          if (body[field] !== undefined && body[field] !== null) throw unsupported(NOT_SUPPORTED[field]);
        }
        const wanted = { name: body.name, sizeMB: body.sizeMB ?? DEFAULT_SIZE_MB };
        return withToken(await volumes.create(caller.team, wanted), caller, res);
      },
    ),

    route('GET /volumes', { summary: 'List volumes by name', answer: z.array(VolumeView) }, ({ caller }) =>
      volumes.viewsOf(caller.team),
    ),

    route(
      'GET /volumes/{id}',
      { summary: 'Describe a volume, by its id or name, with a token for its content', answer: VolumeWithToken },
      async ({ params, caller, res }) =>
        withToken(await volumes.viewOf(await volumes.get(caller.team, params.id)), caller, res),
    ),

    route(
      'DELETE /volumes/{id}',
      { summary: 'Delete a volume that no sandbox has mounted, with its files', audited: true },
      ({ params, caller }) => volumes.delete(caller.team, params.id),
    ),
  ].flat();
}
