import { createHash, timingSafeEqual } from 'node:crypto';
import { EnvdError } from './errors.ts';
import type { Exchange } from './exchange.ts';

const OPERATIONS: Partial<Record<string, string>> = { GET: 'read', POST: 'write' };

const sha256 = (text: string): Buffer => createHash('sha256').update(text).digest();
const sameSecret = (a: string, b: string): boolean => timingSafeEqual(sha256(a), sha256(b));

/** A request's target, which may be only a path. */
export const parseUrl = (url: string | URL): URL | null => URL.parse(String(url), 'http://sandbox');

/** Whether `url` is a file URL that was signed with `accessToken` for `method`. It may have expired. */
export function signatureMatches(url: string | URL, method: string | undefined, accessToken: string): boolean {
  const parsed = parseUrl(url);
  const operation = OPERATIONS[method ?? ''];
  if (parsed?.pathname !== '/files' || !operation) return false;
  const query = parsed.searchParams;
  const expiration = query.get('signature_expiration');
  // The fields are joined with colons, so a colon here would let one URL's signature fit another.
  if (expiration !== null && !/^-?\d+$/.test(expiration)) return false;
  const fields = [query.get('path') ?? '', operation, query.get('username') ?? '', accessToken];
  const digest = sha256([...fields, ...(expiration === null ? [] : [expiration])].join(':'));
  // A plus sign that was not escaped arrives as a space.
  const signature = query.get('signature')?.replaceAll(' ', '+') ?? '';
  return sameSecret(signature, `v1_${digest.toString('base64').replace(/=+$/, '')}`);
}

export function authenticate({ req, url, sandbox }: Exchange): void {
  const token = req.headers['x-access-token'];
  if (typeof token === 'string' && token !== '') {
    if (sameSecret(token, sandbox.accessToken)) return;
    throw new EnvdError('unauthenticated', "The access token is not this sandbox's; connect to the sandbox again.");
  }
  if (!url.searchParams.has('signature')) {
    throw new EnvdError('unauthenticated', "Send the sandbox's access token in X-Access-Token, or use a signed URL.");
  }
  if (!signatureMatches(url, req.method, sandbox.accessToken)) {
    throw new EnvdError('unauthenticated', 'invalid signature');
  }
  if (Number(url.searchParams.get('signature_expiration') ?? Infinity) < Math.floor(Date.now() / 1000)) {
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
