import { randomUUID, X509Certificate } from 'node:crypto';
import { mkdtempSync, rmSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { Readable } from 'node:stream';
import { afterAll, describe, expect, test } from 'vitest';
import { readValue } from '../../cli/client/team-secrets.ts';
import { HeaderRules, headersFor, shownRules, storedRules } from '../../domain/header-rules.ts';
import { describeIssues, FORMAT } from '../../domain/record.ts';
import { ClusterSecret } from '../../domain/secrets.ts';
import { MAX_SECRETS } from '../../domain/team-secrets.ts';
import { Authority } from '../../host/network/authority.ts';
import { DirectoryStore } from '../../store/directory-store.ts';
import { keys } from '../../store/keys.ts';
import { putRecord } from '../../store/records.ts';
import { TeamSecrets } from '../../store/team-secrets.ts';

const secret = new ClusterSecret('a');

describe("a team's secrets", () => {
  const folder = mkdtempSync(join(tmpdir(), 'aenv-secrets-'));
  afterAll(() => rmSync(folder, { recursive: true }));
  const store = new DirectoryStore(folder);
  const process = () => new TeamSecrets(store, secret);

  test('creates that race through several servers stop exactly at the limit, and take a name once', async () => {
    const team = randomUUID();
    await process().create(team, 'first', { value: 'v' });
    const [first] = JSON.parse((await store.get(keys.secrets(team))).body).secrets;
    const secrets = Array.from({ length: MAX_SECRETS - 4 }, (_, at) => ({ ...first, name: `old-${at}` }));
    await putRecord(store, keys.secrets(team), { format: FORMAT, secrets });

    const race = (names) => Promise.allSettled(names.map((name) => process().create(team, name, { value: 'v' })));
    const refusals = (results) => results.flatMap(({ reason }) => reason?.message ?? []);
    expect(refusals(await race(['same', 'same', 'same']))).toEqual(Array(2).fill(expect.stringContaining('already')));
    expect(refusals(await race([...'abcdefgh']))).toEqual(Array(5).fill(expect.stringContaining('at most 200')));
    expect(await process().list(team)).toHaveLength(MAX_SECRETS);
    await process().deleteAll(team);
    expect(await process().list(team)).toEqual([]);
  });

  test('a host that reads all the time sees each change once it is answered, and shares its reads', async () => {
    const team = randomUUID();
    let reads = 0;
    const host = new TeamSecrets({ get: (key) => (reads++, store.get(key)) }, secret);
    const valueOf = async () => (await host.values(team))('key');
    expect(await Promise.all([valueOf(), valueOf()])).toEqual([undefined, undefined]);
    expect(reads).toBe(1);

    async function after(change) {
      const busy = setInterval(valueOf, 1);
      await change.finally(() => clearInterval(busy));
      return valueOf();
    }
    expect(await after(process().create(team, 'key', { value: 'one' }))).toBe('one');
    expect(await after(process().update(team, 'KEY', { value: '' }))).toBe('');
    expect(await after(process().delete(team, 'key'))).toBeUndefined();
  });
});

describe('header rules', () => {
  const withHeaders = (headers) => ({ 'a.test': [{ transform: { headers } }] });
  const many = (count, entryOf) => Object.fromEntries(Array.from({ length: count }, (_, at) => entryOf(at)));
  const placeholders = (count) => Array.from({ length: count }, (_, at) => `\${e2b.secrets.s${at}}`).join('');

  test.each([
    ['at most 10 names', many(11, (at) => [`n${at}.test`, []])],
    ['a name or *.name', { '*': [] }],
    ['a name or *.name', { '203.0.113.2': [] }],
    ['a name or *.name', { 'a.test:443': [] }],
    ['at most 128 characters', { [`${'a'.repeat(62)}.${'b'.repeat(62)}.test`]: [] }],
    ['two spellings', { 'a.test': [], 'A.test': [] }],
    ['at most one rule', { 'a.test': [{}, {}] }],
    ['match', { 'a.test': [{ match: { path: '/v1' } }] }],
    ['at most 20 headers', withHeaders(many(21, (at) => [`h${at}`, 'v']))],
    ['valid in HTTP', withHeaders({ 'a b': 'hush' })],
    ['at most 64 characters', withHeaders({ ['h'.repeat(65)]: 'hush' })],
    ['must not set', withHeaders({ HOST: 'hush' })],
    ['two spellings', withHeaders({ a: 'hush', A: 'hush' })],
    ['2048', withHeaders({ a: 'hush'.repeat(513) })],
    ['line end', withHeaders({ a: 'hush\r\nb: c' })],
    ["secret's name", withHeaders({ a: '${e2b.secrets.hush' })],
    ["secret's name", withHeaders({ a: 'hush${e2b.secrets.}' })],
    ["secret's name", withHeaders({ a: '${e2b.secrets.${e2b.secrets.hush}}' })],
    ["secret's name", withHeaders({ a: '${e2b.secrets.sec_hush}' })],
    ['identity', withHeaders({ a: '${e2b.identity.tokens.hush}' })],
    ['at most 32 secrets', withHeaders({ a: placeholders(33) })],
    ['16384 bytes', withHeaders(many(9, (at) => [`h${at}`, 'hush'.repeat(500)]))],
  ])('a refusal says %j, and shows no value', (words, rules) => {
    const message = describeIssues(HeaderRules.safeParse(rules).error);
    expect(message).toContain(words);
    expect(message).not.toContain('hush');
  });

  test('each limit itself is allowed, and so is any other ${', () => {
    const headers = { ...many(17, (at) => [`h${at}`, '${a} ${']), a: placeholders(32), b: 'v'.repeat(2048) };
    const rules = { ...many(9, (at) => [`*.n${at}`, [{}]]), ...withHeaders({ ...headers, ['h'.repeat(64)]: '' }) };
    expect(HeaderRules.parse(rules)).toEqual(rules);
  });

  test('an exact name wins, then the longest wildcard, and a rule without headers exempts', () => {
    const rule = (which) => [{ transform: { headers: { which } } }];
    const given = { '*.test': rule('short'), '*.B.test': rule('long'), 'a.b.test': rule('exact'), 'c.b.test': [{}] };
    const names = ['a.b.test', 'x.y.b.test', 'b.test', 'c.b.test', 'test', 'constructor'];
    expect(names.map((name) => headersFor(storedRules(given), name)?.which)).toEqual([
      ...['exact', 'long', 'short'],
      ...Array(3).fill(undefined),
    ]);
  });

  test('a reader is shown only placeholders, and nobody a randomized one', () => {
    const rules = HeaderRules.parse(
      withHeaders({ a: 'sk-1 ${e2b.secrets.a}${e2b.secrets.b}', b: '${e2b.secrets.v2.0a}' }),
    );
    expect([false, true].map((readOnly) => shownRules(rules, { readOnly }))).toEqual([
      withHeaders({ a: 'sk-1 ${e2b.secrets.a}${e2b.secrets.b}' }),
      withHeaders({ a: '[hidden]${e2b.secrets.a}${e2b.secrets.b}' }),
    ]);
  });
});

test('every holder of a cluster secret is the same authority, and nobody else is', () => {
  const [one, other, stranger] = [secret, secret, new ClusterSecret('b')].map((each) => new Authority(each));
  const root = new X509Certificate(one.certificate);
  const leaves = [other, stranger].map((authority) => new X509Certificate(authority.identityFor('a.test').cert));
  expect(leaves.map((leaf) => leaf.checkIssued(root) && leaf.verify(root.publicKey))).toEqual([true, false]);
  expect([root.ca, leaves[0].ca, leaves[0].subjectAltName]).toEqual([true, false, 'DNS:a.test']);
  expect([other, stranger].map((authority) => authority.isIn(`before\n${one.certificate}`))).toEqual([true, false]);
});

describe('`aenv secret set`', () => {
  const read = (bytes) => readValue(Readable.from([Buffer.from(bytes)]));

  test.each([
    ['as it is', 'sk-é 1'],
    ['with a newline', 'sk-é 1\n'],
    ['with spaces around it', ' sk-é 1 \n  \n'],
    ['with a byte-order mark and CRLF', '\uFEFFsk-é 1\r\n\r\n'],
    ["in PowerShell's UTF-16", Buffer.from('\uFEFFsk-é 1\r\n', 'utf16le')],
  ])('takes a value %s', async (_how, bytes) => {
    expect(await read(bytes)).toBe('sk-é 1');
  });

  test.each([
    ['is empty', '\r\n'],
    ['several lines', 'a\nb\n'],
    ['not text', [0x61, 0xe9]],
    ['not text', Buffer.from('key', 'utf16le')],
    ['at most 64 KiB', 'x'.repeat(65_537)],
    ['at most 64 KiB', 'x'.repeat(1 << 20)],
  ])('says that a value %s', async (words, bytes) => {
    await expect(read(bytes)).rejects.toThrow(words);
  });
});
