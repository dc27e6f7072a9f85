import { once } from 'node:events';
import { mkdtempSync, rmSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { pino } from 'pino';
import { Registry } from 'prom-client';
import { expect, onTestFinished, test, vi } from 'vitest';
import { createApp } from '../../api/http/app.ts';
import { AuditLog } from '../../api/http/audit.ts';
import { Keyring } from '../../api/http/keyring.ts';
import { listAuditEntries } from '../../db/audit.ts';
import { Database } from '../../db/database.ts';
import { ROOT_KEY } from '../../domain/api-keys.ts';
import { AenvError } from '../../domain/errors.ts';
import { ClusterSecret } from '../../domain/secrets.ts';
import { SWEPT_FOLDERS } from '../../fleet/gc/folders.ts';
import { DirectoryStore } from '../../store/directory-store.ts';
import { joinFleet } from '../../store/fleet.ts';
import { keys } from '../../store/keys.ts';
import { folderWith } from '../support/setup.ts';

/** The keyrings of two API servers. Neither reads on the side until it is started. */
function twoApiServers() {
  const root = mkdtempSync(join(tmpdir(), 'aenv-keys-'));
  const store = new DirectoryStore(root);
  const options = { store, secret: new ClusterSecret('secret'), logger: pino({ level: 'silent' }), apiKey: 'root-key' };
  const [one, other] = [new Keyring(options), new Keyring(options)];
  onTestFinished(() => {
    for (const keyring of [one, other]) keyring.stop();
    rmSync(root, { recursive: true });
  });
  return { store, one, other };
}

const nameOf = async (keyring, key) => (await keyring.callerOf(key))?.key;

test('a new key holds at once on another API server, and a revoked one soon ends there', async () => {
  const { one, other } = twoApiServers();
  await other.start();
  const { key } = await one.add('ci');
  expect(key).toMatch(/^e2b_[0-9a-f]{40}$/);
  expect([await nameOf(other, key), await nameOf(other, 'root-key')]).toEqual(['ci', ROOT_KEY]);
  await one.revoke('ci');
  expect(await nameOf(one, key)).toBeUndefined();
  await expect.poll(() => nameOf(other, key)).toBeUndefined();
});

test('good, wrong and revoked keys cost no store call, and so outlast an outage', async () => {
  const { store, one } = twoApiServers();
  const [good, revoked] = [await one.add('good'), await one.add('revoked')];
  await one.revoke('revoked');
  await nameOf(one, revoked.key);
  const get = vi.spyOn(store, 'get').mockRejectedValue(new Error('down'));
  const given = [good.key, revoked.key, `e2b_${'0'.repeat(40)}`, ''];
  expect(await Promise.all(given.map((key) => nameOf(one, key)))).toEqual(['good', undefined, undefined, undefined]);
  expect(get).not.toHaveBeenCalled();
});

test('a key is kept from guests even by an API server that has not read it', async () => {
  const { one, other } = twoApiServers();
  const { key } = await one.add('ci');
  expect([key, 'root-key', `e2b_${'0'.repeat(40)}`].map((text) => other.isOurs(text))).toEqual([true, true, false]);
});

test('racing changes all hold, and the store has a version and no key, outside what is swept', async () => {
  const { store, one, other } = twoApiServers();
  const added = await Promise.all([one.add('a'), other.add('b'), one.add('c')]);
  await expect(other.add('a')).rejects.toThrow('There is a key called a');
  await expect(other.revoke('d')).rejects.toThrow('There is no key called d');
  const listed = (await other.list()).toSorted((a, b) => a.name.localeCompare(b.name));
  expect(listed).toEqual(added.map(({ key: _, ...view }) => view));

  const stored = (await store.get(keys.apiKeys)).body.toString();
  expect(JSON.parse(stored).format).toBe(1);
  expect(added.filter(({ key }) => stored.includes(key.slice(8)))).toEqual([]);
  expect(Object.keys(SWEPT_FOLDERS).filter((folder) => keys.apiKeys.startsWith(folder))).toEqual([]);
});

test('only the root key manages keys, and each call is measured under its route, and each change logged', async () => {
  const metrics = new Registry();
  const [logger, database] = [pino({ level: 'error' }), await Database.open({ home: await folderWith() })];
  onTestFinished(() => database.close());
  const { store, one: keyring } = twoApiServers();
  const audit = new AuditLog({ database, logger });
  const server = createApp({ logger, keyring, metrics, audit }).listen(0, '127.0.0.1');
  await once(server, 'listening');
  onTestFinished(() => server.close().closeAllConnections());
  const call = (key, method, path, body) =>
    fetch(`http://127.0.0.1:${server.address().port}${path}`, {
      method,
      headers: { 'x-api-key': key },
      body: JSON.stringify(body),
    });

  const { key } = await (await call('root-key', 'POST', '/keys', { name: 'ci@team' })).json();
  for (const [status, ...request] of [
    [400, 'root-key', 'POST', '/keys', { name: ROOT_KEY }],
    [409, 'root-key', 'POST', '/keys', { name: 'ci@team' }],
    [200, key, 'GET', '/teams'],
    [403, key, 'GET', '/keys'],
    [403, key, 'POST', '/keys', { name: 'more' }],
    [403, key, 'DELETE', '/keys/ci@team'],
    [200, 'root-key', 'GET', '/keys'],
    [204, 'root-key', 'DELETE', '/keys/ci%40team'],
    [401, key, 'GET', '/teams'],
  ]) {
    expect([(await call(...request)).status, ...request]).toEqual([status, ...request]);
  }
  await expect.poll(() => metrics.metrics()).toContain('_count{operation="DELETE /keys/{name}",status="204"} 1');

  store.put = () => Promise.reject(new AenvError('unavailable', 'The store is down.'));
  expect((await call('root-key', 'POST', '/keys', { name: 'lost' })).status).toBe(503);
  const { entries } = await listAuditEntries(database, { limit: 9 });
  expect(entries.map(({ action, subject, failed }) => [action, subject, failed]).sort()).toEqual([
    ['DELETE /keys/{name}', 'ci@team', false],
    ['POST /keys', 'ci@team', false],
    ['POST /keys', 'lost', true],
  ]);
});

test("a newer release's record is refused and left alone", async () => {
  const { store, one } = twoApiServers();
  await store.put(keys.apiKeys, '{"format":99}');
  await expect(one.start()).rejects.toThrow('newer aenv');
  await expect(one.add('ci')).rejects.toThrow('newer aenv');
  expect((await store.get(keys.apiKeys)).body.toString()).toBe('{"format":99}');
});

test.for([
  ['a team', (keyring) => keyring.addTeam('red')],
  ['a read-only key', (keyring) => keyring.add('reader', { readOnly: true })],
])('%s raises the format of the store, so that release 0.1.0 refuses it, and a plain key does not', async ([, add]) => {
  const { store, one } = twoApiServers();
  await joinFleet(store, new ClusterSecret('secret'));
  const formats = () =>
    Promise.all([keys.fleet, keys.apiKeys].map(async (key) => JSON.parse((await store.get(key)).body).format));
  await one.add('plain');
  expect(await formats()).toEqual([1, 1]);
  await add(one);
  expect(await formats()).toEqual([2, 2]);
});
