import { type Request, Router } from 'express';
import { z } from 'zod';
import { FilesHash } from '../../domain/docker-build.ts';
import { AenvError } from '../../domain/errors.ts';
import { type ClusterSecret, secretsMatch } from '../../domain/secrets.ts';
import { parse } from '../errors.ts';
import type { Services } from '../services.ts';

const LINK_LIFETIME_SECONDS = 6 * 3600;
const MAX_UPLOAD_GIB = 256;

const LinkQuery = z.object({ expires: z.string().default(''), signature: z.string().default('') });

const signatureOf = (secret: ClusterSecret, hash: string, expires: string): string =>
  secret.token('upload', `${hash} ${expires}`);

/** The SDKs send no key with an upload, so its URL carries a credential. It leads where the client found the API. */
export function uploadUrl(req: Request, secret: ClusterSecret, hash: string): string {
  const expires = String(Math.floor(Date.now() / 1000) + LINK_LIFETIME_SECONDS);
  const forwarded = (name: string): string | undefined => req.get(`x-forwarded-${name}`)?.split(',')[0]?.trim();
  const origin = `${forwarded('proto') ?? req.protocol}://${forwarded('host') ?? req.get('host') ?? 'localhost'}`;
  return `${origin}/uploads/${hash}?expires=${expires}&signature=${signatureOf(secret, hash, expires)}`;
}

async function* bounded(body: AsyncIterable<Buffer>): AsyncGenerator<Buffer> {
  let bytes = 0;
  for await (const chunk of body) {
    bytes += chunk.length;
    if (bytes > MAX_UPLOAD_GIB * 2 ** 30) throw new AenvError('invalid', `An upload is at most ${MAX_UPLOAD_GIB} GiB.`);
    yield chunk;
  }
}

/** Mount it before the key check and the body parser. */
export const uploadRoutes = ({ builds, secret }: Services): Router =>
  Router().put('/uploads/:hash', async (req, res) => {
    const hash = parse(FilesHash, req.params.hash);
    const { expires, signature } = parse(LinkQuery, req.query);
    if (!secretsMatch(signature, signatureOf(secret, hash, expires)) || Number(expires) * 1000 < Date.now()) {
      throw new AenvError('unauthenticated', 'The upload link is wrong or has expired; ask for a new one.');
    }
    try {
      await builds.uploads.save(hash, bounded(req));
    } catch (error) {
      // A client that has hung up is no fault of the server's.
      if (req.errored !== error) throw error;
    }
    res.sendStatus(200);
  });
