// The headers that a host adds to a guest's HTTPS requests. No message here shows a header's value.
import { z } from 'zod';
import { isHostName, matchesName } from './network.ts';
import { isRandomized, PLACEHOLDER_OPENING, placeholderOf, SecretName } from './team-secrets.ts';
import type { Caller } from './teams.ts';

const MAX_NAMES = 10;
const MAX_NAME_LENGTH = 128;
const MAX_HEADERS = 20;
const MAX_HEADER_NAME_LENGTH = 64;
const MAX_VALUE_LENGTH = 2048;
const MAX_SECRETS_PER_NAME = 32;
/** The rules are in the sandbox's memo, which each change of state writes again. */
const MAX_BYTES = 16 * 1024;

/** These say where a request goes and where it ends, which only the host may decide. */
const RESERVED_HEADERS = new Set([
  ...['host', 'content-length', 'transfer-encoding', 'connection', 'upgrade', 'te', 'trailer', 'expect'],
  ...['keep-alive', 'proxy-connection', 'http2-settings'],
]);

const IDENTITY_OPENING = '${e2b.identity.tokens.';
const PLACEHOLDER = /\$\{e2b\.secrets\.([^}]*)\}/;

export type RuleHeaders = Record<string, string>;

/** Any text but control characters, of which a tab is allowed. */
export const isHeaderValue = (text: string): boolean => /^[\t\x20-\x7e\x80-\u{10ffff}]*$/u.test(text);

/** A value's pieces in order. Each is plain text, or a secret's reference as it was written. */
export const piecesOf = (value: string): { text: string; isSecret: boolean }[] =>
  value.split(PLACEHOLDER).map((text, at) => ({ text, isSecret: at % 2 === 1 }));

export const secretsIn = (headers: RuleHeaders): Set<string> =>
  new Set(
    Object.values(headers)
      .flatMap(piecesOf)
      .flatMap(({ text, isSecret }) => (isSecret ? text.toLowerCase() : [])),
  );

/** Such a value goes only into a request whose guest has sent that very value, and is shown to nobody. */
export const hasRandomized = (value: string): boolean =>
  piecesOf(value).some(({ text, isSecret }) => isSecret && isRandomized(text));

const isWellFormed = (value: string): boolean =>
  piecesOf(value).every(({ text, isSecret }) =>
    isSecret ? isRandomized(text) || SecretName.safeParse(text).success : !text.includes(PLACEHOLDER_OPENING),
  );

const hasDistinctKeys = (map: object): boolean =>
  new Set(Object.keys(map).map((key) => key.toLowerCase())).size === Object.keys(map).length;

const everyKey =
  (accepts: (key: string) => boolean) =>
  (map: object): boolean =>
    Object.keys(map).every(accepts);

const HeaderValue = z
  .string()
  .max(MAX_VALUE_LENGTH, { abort: true })
  .refine(isHeaderValue, 'must not hold a line end or another control character')
  .refine((value) => !value.includes(IDENTITY_OPENING), 'workload identity is not supported yet')
  .refine(isWellFormed, `each ${PLACEHOLDER_OPENING} must go on with a secret's name and }`);

const Headers = z
  .record(z.string(), HeaderValue)
  .refine((headers) => Object.keys(headers).length <= MAX_HEADERS, `must have at most ${MAX_HEADERS} headers`)
  .refine(
    everyKey((name) => name.length <= MAX_HEADER_NAME_LENGTH && /^[\w!#$%&'*+.^`|~-]+$/.test(name)),
    `a name must be valid in HTTP, and have at most ${MAX_HEADER_NAME_LENGTH} characters`,
  )
  .refine(
    everyKey((name) => !RESERVED_HEADERS.has(name.toLowerCase())),
    `must not set ${[...RESERVED_HEADERS].join(', ')}`,
  )
  .refine(hasDistinctKeys, 'must not have one name in two spellings')
  .refine(
    (headers) => secretsIn(headers).size <= MAX_SECRETS_PER_NAME,
    `must use at most ${MAX_SECRETS_PER_NAME} secrets`,
  );

// Strict, since a field of a newer SDK may narrow where a header goes.
const Rule = z.strictObject({ transform: z.strictObject({ headers: Headers.nullish() }).nullish() });

/** As its user writes them. */
export const HeaderRules = z
  .record(z.string(), z.array(Rule).max(1, 'must have at most one rule'))
  .refine((rules) => Object.keys(rules).length <= MAX_NAMES, `must have at most ${MAX_NAMES} names`)
  .refine(
    everyKey((name) => name.length <= MAX_NAME_LENGTH && isHostName(name.replace(/^\*\./, ''))),
    `each key must be a name or *.name, of at most ${MAX_NAME_LENGTH} characters`,
  )
  .refine(hasDistinctKeys, 'must not have one name in two spellings')
  .refine(
    (rules) => new TextEncoder().encode(JSON.stringify(rules)).length <= MAX_BYTES,
    `must be at most ${MAX_BYTES} bytes as JSON; put long values into secrets`,
  );

/** As they are kept and shown: the names are in lower case, and nothing is null. */
export const StoredRules = z.record(
  z.string(),
  z.array(z.object({ transform: z.object({ headers: z.record(z.string(), z.string()) }).optional() })),
);
export type StoredRules = z.infer<typeof StoredRules>;

/** The stored form, with `change` applied to each rule's headers. */
export function storedRules(
  rules: z.infer<typeof HeaderRules>,
  change = (headers: RuleHeaders) => headers,
): StoredRules {
  return Object.fromEntries(
    Object.entries(rules).map(([name, list]) => [
      name.toLowerCase(),
      list.map(({ transform }) => (transform?.headers ? { transform: { headers: change(transform.headers) } } : {})),
    ]),
  );
}

const withoutLiterals = (value: string): string =>
  piecesOf(value)
    .map(({ text, isSecret }) => (isSecret ? placeholderOf(text) : text && '[hidden]'))
    .join('');

/** A read-only key sees only the placeholders, since any other text may be a key. */
export const shownRules = (rules: StoredRules, { readOnly }: Pick<Caller, 'readOnly'>): StoredRules =>
  storedRules(rules, (headers) =>
    Object.fromEntries(
      Object.entries(headers)
        .filter(([, value]) => !hasRandomized(value))
        .map(([header, value]) => [header, readOnly ? withoutLiterals(value) : value]),
    ),
  );

/** Those of the exact name, or else of the longest wildcard. Undefined if that rule has none, so it exempts the name. */
export function headersFor(rules: StoredRules, name: string): RuleHeaders | undefined {
  const matching = Object.keys(rules).filter((pattern) => matchesName(pattern, name));
  const best = matching.includes(name) ? name : matching.sort((a, b) => b.length - a.length)[0];
  const headers = best === undefined ? undefined : rules[best]?.[0]?.transform?.headers;
  return headers && Object.keys(headers).length > 0 ? headers : undefined;
}
