// A volume's token stands for one API key in one volume, and is never stored. It has no expiry, since the SDKs never
// renew one. It ends with its key, its team or its volume.
import type { RequestHandler } from 'express';
import { AenvError } from '../../domain/errors.ts';
import { secretsMatch } from '../../domain/secrets.ts';
import type { Caller } from '../../domain/teams.ts';
import type { Services } from '../services.ts';

const BEARER = /^Bearer +([0-9a-f-]{36})\.([0-9a-f-]{36})\.([0-9a-f]{64})\.([0-9a-f]{64})$/i;

const signatureOf = ({ secret }: Services, volumeId: string, teamId: string, keyId: string): string =>
  secret.token('volume', `${teamId} ${keyId} ${volumeId}`);

export function tokenFor(services: Services, caller: Caller, volumeId: string): string {
  const keyId = services.keyring.keyIdOf(caller);
  return [volumeId, caller.team.id, keyId, signatureOf(services, volumeId, caller.team.id, keyId)].join('.');
}

async function grantOf(services: Services, authorization: string): Promise<{ caller: Caller; id: string } | undefined> {
  const [, id, teamId = '', keyId = '', signature = ''] = BEARER.exec(authorization) ?? [];
  // First, so that a stranger's request costs no read of the store.
  if (!id || !secretsMatch(signature, signatureOf(services, id, teamId, keyId))) return undefined;
  const caller = await services.keyring.callerOfKeyId(keyId, teamId);
  return caller && { caller, id };
}

/** Lets in a call with a token for the volume in its path, and leaves its `Caller` in `res.locals.caller`. */
export const requireVolumeToken =
  (services: Services): RequestHandler =>
  async (req, res, next) => {
    const grant = await grantOf(services, req.get('authorization') ?? '');
    const name = grant && (await services.volumes.nameOf(grant.caller.team, grant.id));
    // After `Volume.connect` with a name, the SDKs use that name as the id.
    if (!grant || (req.params.id !== grant.id && req.params.id !== name)) {
      res.set('WWW-Authenticate', 'Bearer');
      const remedy = 'GET /volumes/{id} gives a new one';
      throw new AenvError(
        'unauthenticated',
        `The volume's token is missing or wrong, or its key was revoked; ${remedy}.`,
      );
    }
    res.locals.caller = grant.caller;
    req.params.id = grant.id;
    next();
  };
