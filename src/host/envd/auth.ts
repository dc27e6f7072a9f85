import { secretsMatch } from '../../domain/secrets.ts';
import { signatureHasExpired, signatureMatches } from '../../domain/signed-url.ts';
import { EnvdError } from './errors.ts';
import type { Exchange } from './exchange.ts';

export function authenticate({ req, url, sandbox }: Exchange): void {
  const token = req.headers['x-access-token'];
  if (typeof token === 'string' && token !== '') {
    if (secretsMatch(token, sandbox.accessToken)) return;
    throw new EnvdError('unauthenticated', "The access token is not this sandbox's; connect to the sandbox again.");
  }
  if (!url.searchParams.has('signature')) {
    throw new EnvdError('unauthenticated', "Send the sandbox's access token in X-Access-Token, or use a signed URL.");
  }
  if (!signatureMatches(url, req.method, sandbox.accessToken)) {
    throw new EnvdError('unauthenticated', 'invalid signature');
  }
  if (signatureHasExpired(url)) {
    throw new EnvdError('unauthenticated', 'signature is already expired');
  }
}

/** The user of an RPC. The name ends at the last colon, because it may be `user:group`. */
export function rpcUser({ req, sandbox }: Exchange): string {
  const encoded = /^Basic +(\S+)$/i.exec(req.headers.authorization ?? '')?.[1] ?? '';
  const credentials = Buffer.from(encoded, 'base64').toString();
  const end = credentials.lastIndexOf(':');
  return (end < 0 ? credentials : credentials.slice(0, end)) || sandbox.user;
}

/** The user of a plain route. */
export const queryUser = ({ url, sandbox }: Exchange): string => url.searchParams.get('username') || sandbox.user;
