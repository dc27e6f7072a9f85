// What HTTP/1.1 and HTTP/2 share when a host adds a rule's headers. The guest reads every message here.
import type { IncomingHttpHeaders } from 'node:http';
import { hasRandomized, isHeaderValue, piecesOf, type RuleHeaders, secretsIn } from '../../domain/header-rules.ts';
import { secretsMatch } from '../../domain/secrets.ts';
import type { SecretValues } from '../../store/team-secrets.ts';
import { MAX_HEADER_BYTES } from '../../util/http.ts';

/** TRACE and TRACK send a request's headers back, and CONNECT names another server. */
const REFUSED_METHODS = /\b(TRACE|TRACK|CONNECT)\b/i;
const METHOD_HEADERS = ['x-http-method-override', 'x-http-method', 'x-method-override'];

/** A server's front may choose the site by any of these, so the guest's own are dropped. */
const ROUTING_HEADERS = ['host', 'forwarded', 'x-forwarded-host', 'x-forwarded-server', 'x-host', 'x-original-host'];

/** An answer of the host's own. The request has not been sent on. */
export class Refusal extends Error {
  readonly status: number;

  constructor(status: number, message: string, options?: ErrorOptions) {
    super(message, options);
    this.status = status;
  }

  get body(): { code: number; message: string } {
    return { code: this.status, message: `The sandbox's host did not send this request. ${this.message}` };
  }
}

export interface RuledRequest {
  method: string;
  target: string;
  headers: IncomingHttpHeaders;
}

export interface HeaderChanges {
  added: RuleHeaders;
  /** Says of each of the guest's headers, in lower case, whether it is dropped. */
  isWithheld: (header: string) => boolean;
}

/** The rule of one connection. */
export interface Rule {
  /** The name that the guest asked for, which the server has proved to be its own. */
  name: string;
  /** By the rule and the secrets as they are now. Throws a `Refusal`. */
  changesTo(request: RuledRequest): Promise<HeaderChanges>;
}

/** Refuses a request that could take the headers to another site, or bring them back. */
export function checkRequest(name: string, { method, target, headers }: RuledRequest): void {
  if ([method, ...METHOD_HEADERS.map((header) => headers[header])].some((text) => REFUSED_METHODS.test(String(text)))) {
    throw new Refusal(405, 'TRACE and CONNECT are not allowed for a name with a header rule.');
  }
  if (!target.startsWith('/') && !(target === '*' && method === 'OPTIONS')) {
    throw new Refusal(400, 'Its target must be a path.');
  }
  for (const site of [headers.host ?? [], headers[':authority'] ?? []].flat()) {
    if (site.toLowerCase().replace(/\.?(:443)?$/, '') !== name) {
      throw new Refusal(421, `Its host must be ${name}, as in the TLS handshake.`);
    }
  }
}

/** HTTP/2 forbids blanks around a value, and HTTP/1.1 ignores them. */
const withoutBlanks = (value: string): string => value.replace(/^[ \t]+|(?<![ \t])[ \t]+$/g, '');

/** Replaces the placeholders, and gives each value as Node sends it: one character for each byte of its UTF-8. */
async function fill(headers: RuleHeaders, readSecrets: () => Promise<SecretValues>): Promise<RuleHeaders> {
  const secrets = new Map<string, string>();
  const names = secretsIn(headers);
  if (names.size > 0) {
    const valueOf = await readSecrets();
    for (const name of names) {
      const value = valueOf(name);
      if (value === undefined)
        throw new Refusal(502, `Its header rule needs the secret ${name}, which does not exist.`);
      if (!isHeaderValue(value)) throw new Refusal(502, `The secret ${name} has a line end or a control character.`);
      secrets.set(name, value);
    }
  }
  let room = MAX_HEADER_BYTES;
  const filled = Object.entries(headers).map(([header, value]) => {
    const pieces = piecesOf(value).map(({ text, isSecret }) => {
      const bytes = Buffer.from(isSecret ? (secrets.get(text.toLowerCase()) ?? '') : text);
      room -= bytes.length;
      if (room < 0) throw new Refusal(502, `Its rule's headers come to over ${MAX_HEADER_BYTES / 1024} KiB.`);
      return bytes;
    });
    return [header, withoutBlanks(Buffer.concat(pieces).toString('latin1'))] as const;
  });
  return Object.fromEntries(filled);
}

/** What a rule's headers do to a request that has come with `sent`. */
export async function changesOf(
  headers: RuleHeaders,
  sent: IncomingHttpHeaders,
  readSecrets: () => Promise<SecretValues>,
): Promise<HeaderChanges> {
  const wasSent = (header: string, value: string): boolean =>
    secretsMatch(Buffer.from(String(sent[header.toLowerCase()]), 'latin1').toString(), withoutBlanks(value));
  const applied = Object.entries(headers).filter(([header, value]) => !hasRandomized(value) || wasSent(header, value));
  const withheld = new Set([...ROUTING_HEADERS, ...Object.keys(headers).map((header) => header.toLowerCase())]);
  return { added: await fill(Object.fromEntries(applied), readSecrets), isWithheld: (header) => withheld.has(header) };
}
