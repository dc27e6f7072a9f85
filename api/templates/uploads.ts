import type { Request } from 'express';
import { z } from 'zod';
import { FilesHash } from '../../domain/builds/mounts.ts';
import { AenvError } from '../../domain/errors.ts';
import { type ClusterSecret, secretsMatch } from '../../domain/secrets.ts';
import { type Team, scopeOf, TeamId, teamIdOf } from '../../domain/teams.ts';
import { type Route, route } from '../http/route.ts';
import type { Services } from '../services.ts';

const LINK_LIFETIME_SECONDS = 6 * 3600;
const MAX_UPLOAD_GIB = 256;

export const HashParams = z.object({ hash: FilesHash });
const LinkQuery = z.object({
  expires: z.string().default(''),
  signature: z.string().default(''),
  team: TeamId.optional(),
});

const signatureOf = (secret: ClusterSecret, hash: string, expires: string, teamId: string | undefined): string =>
  secret.token(['upload', ...scopeOf({ teamId })].join(' '), `${hash} ${expires}`);

/** The SDKs send no key with an upload, so its URL carries a credential. It leads where the client found the API. */
export function uploadUrl(req: Request, secret: ClusterSecret, hash: string, teamId: string | undefined): string {
  const expires = String(Math.floor(Date.now() / 1000) + LINK_LIFETIME_SECONDS);
  const forwarded = (name: string): string | undefined => req.get(`x-forwarded-${name}`)?.split(',')[0]?.trim();
  const origin = `${forwarded('proto') ?? req.protocol}://${forwarded('host') ?? req.get('host') ?? 'localhost'}`;
  const query = { expires, signature: signatureOf(secret, hash, expires, teamId), ...(teamId && { team: teamId }) };
  return `${origin}/uploads/${hash}?${new URLSearchParams(query).toString()}`;
}

async function* bounded(body: AsyncIterable<Buffer>, { name, quotas }: Team): AsyncGenerator<Buffer> {
  let bytes = 0;
  for await (const chunk of body) {
    bytes += chunk.length;
    if (bytes > MAX_UPLOAD_GIB * 2 ** 30) throw new AenvError('invalid', `An upload is at most ${MAX_UPLOAD_GIB} GiB.`);
    if (bytes > (quotas.maxStoredBytes ?? Infinity)) {
      throw new AenvError('invalid', `The upload is larger than all that team ${name} may store (max-stored).`);
    }
    yield chunk;
  }
}

export const uploadRoutes = ({ builds, keyring, secret, storage }: Services): Route[] =>
  route(
    'PUT /uploads/{hash}',
    {
      summary: "Upload a build's files to the link that was given for them, as a tar that may be gzipped",
      open: true,
      params: HashParams,
      query: LinkQuery,
      streams: 'application/octet-stream',
      status: 200,
    },
    async ({ params: { hash }, query: { expires, signature, team: teamId }, req }) => {
      if (!secretsMatch(signature, signatureOf(secret, hash, expires, teamId)) || Number(expires) * 1000 < Date.now()) {
        throw new AenvError('unauthenticated', 'The upload link is wrong or has expired; ask for a new one.');
      }
      const team = await keyring.team(teamIdOf({ teamId }));
      await storage.requireRoom(team);
      try {
        await builds.uploads.save(hash, bounded(req, team), teamId);
      } catch (error) {
        // A client that has hung up is no fault of the server's.
        if (req.errored !== error) throw error;
      }
    },
  );
