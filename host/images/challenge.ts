// Answers a registry's `WWW-Authenticate`.
import { z } from 'zod';
import { AenvError } from '../../domain/errors.ts';
import { collect } from '../../util/streams.ts';
import type { Login } from './docker-config.ts';
import { followLink } from './endpoint.ts';
import { statusError, type Http, type HttpResponse } from './http.ts';
import { parseJson } from './oci.ts';

const MAX_TOKEN_BYTES = 1 << 20;
const DEFAULT_TOKEN_SECONDS = 60;
/** The share of a token's life for which it is used. */
const TOKEN_LIFE_USED = 0.9;
/** A scheme, or a parameter with a quoted or a bare value. */
const CHALLENGE_PART = /([\w-]+)(?:\s*=\s*(?:"((?:[^"\\]|\\.)*)"|([^\s,]*)))?/g;

const Token = z
  .string()
  .regex(/^[ -~]*$/)
  .nullish();
const TokenAnswer = z.object({
  token: Token,
  access_token: Token,
  expires_in: z.number().positive().optional().catch(undefined),
});

export interface Authorization {
  header: string;
  expiresAt: number;
}

export interface ChallengeContext {
  http: Pick<Http, 'send'>;
  /** Such as `repository:app:pull`. */
  scopes: string[];
  login: Login | undefined;
}

/** The parameters of each scheme, all names in lower case. */
export function parseChallenges(header: string): Map<string, Map<string, string>> {
  const challenges = new Map<string, Map<string, string>>();
  let parameters = new Map<string, string>();
  for (const [, name = '', inQuotes, bare] of header.matchAll(CHALLENGE_PART)) {
    const value = inQuotes?.replace(/\\(.)/g, '$1') ?? bare;
    if (value !== undefined) {
      parameters.set(name.toLowerCase(), value);
    } else {
      parameters = new Map();
      challenges.set(name.toLowerCase(), parameters);
    }
  }
  return challenges;
}

const basicHeader = (login: Login | undefined): string | undefined =>
  login && 'username' in login
    ? `Basic ${Buffer.from(`${login.username}:${login.password}`).toString('base64')}`
    : undefined;

function requestToken(realm: URL, service: string | undefined, context: ChallengeContext): Promise<HttpResponse> {
  const { http, scopes, login } = context;
  const wanted = { ...(service && { service }), scope: scopes.join(' ') };
  if (login && 'identityToken' in login) {
    const grant = { grant_type: 'refresh_token', refresh_token: login.identityToken, client_id: 'aenv' };
    return http.send(realm, { form: new URLSearchParams({ ...grant, ...wanted }) });
  }
  if (service) realm.searchParams.set('service', service);
  realm.searchParams.delete('scope');
  for (const scope of scopes) realm.searchParams.append('scope', scope);
  return http.send(realm, { authorization: basicHeader(login) });
}

/** Undefined if the login, or the lack of one, is refused. */
export async function answerChallenge(
  refusal: HttpResponse,
  context: ChallengeContext,
): Promise<Authorization | undefined> {
  const challenges = parseChallenges(refusal.header('www-authenticate') ?? '');
  const bearer = challenges.get('bearer');
  const realm = bearer?.get('realm');
  if (!realm) {
    const header = challenges.has('basic') ? basicHeader(context.login) : undefined;
    return header === undefined ? undefined : { header, expiresAt: Infinity };
  }

  const response = await requestToken(followLink(refusal.url, realm), bearer?.get('service'), context);
  if ([400, 401, 403, 404].includes(response.status)) {
    await response.discard();
    return undefined;
  }
  if (response.status !== 200) throw await statusError(response);
  const answer = TokenAnswer.safeParse(parseJson((await collect(response.body, MAX_TOKEN_BYTES)) ?? '')).data;
  const token = answer?.token || answer?.access_token;
  if (!token) throw new AenvError('failed', `${response.url.host} answered without a token; check the registry.`);
  const seconds = answer.expires_in ?? DEFAULT_TOKEN_SECONDS;
  return { header: `Bearer ${token}`, expiresAt: Date.now() + seconds * 1000 * TOKEN_LIFE_USED };
}
