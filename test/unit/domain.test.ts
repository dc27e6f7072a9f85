import { readFileSync } from 'node:fs';
import { expect, test } from 'vitest';
import { z } from 'zod';
import { parseSettings } from '../../config/settings/schema.ts';
import { VERSION } from '../../config/version.ts';
import { derivedId, derivedUuid, randomId } from '../../domain/ids.ts';
import { sealedBuildEnvOf } from '../../domain/manifest.ts';
import { isId } from '../../domain/names.ts';
import { ClusterSecret } from '../../domain/secrets.ts';
import { parseTemplateReference } from '../../domain/template.ts';
import { withEnv } from '../../host/sandboxes/running.ts';
import { formatRange, overlaps, parseRange } from '../../util/address-range.ts';
import { KeyedMutex } from '../../util/keyed-mutex.ts';

test('settings have defaults, and an empty variable is unset', () => {
  expect(parseSettings({ AENV_PORT: '', AENV_TEMPORAL_UI_PORT: '9000', AENV_CACHE_SIZE: '1.5G' })).toMatchObject({
    home: '/var/lib/aenv',
    port: 8000,
    temporalUiPort: 9000,
    cacheSize: 1.5 * 2 ** 30,
  });
});

test.each([
  ['AENV_PORT', 'eighty'],
  ['AENV_TEMPORAL_PORT', '70000'],
  ['AENV_VMM', 'xen'],
  ['AENV_NETWORK_RANGE', '10.0.0.0/31'],
  ['AENV_ALLOWED_RANGES', '10.0.0.0/8, accept'],
  ['AENV_CACHE_SIZE', 'lots'],
])('a wrong %s is named', (name, value) => {
  expect(() => parseSettings({ [name]: value })).toThrow(new RegExp(`^${name}: `));
});

test('a sealed value opens only unchanged, and only with its secret', () => {
  const secret = new ClusterSecret('one');
  const sealed = secret.encrypt('hidden');
  expect(secret.decrypt(sealed, z.string())).toBe('hidden');
  expect(() => new ClusterSecret('two').decrypt(sealed, z.string())).toThrow('another cluster secret');
  expect(() => secret.decrypt(sealed.slice(0, -2), z.string())).toThrow('another cluster secret');
});

test('ids have one form, and derived ones depend on how the parts are split', () => {
  expect([randomId(), derivedId('a')].every(isId)).toBe(true);
  expect(z.uuid().safeParse(derivedUuid('a')).success).toBe(true);
  expect(derivedId('ab', 'c')).not.toBe(derivedId('a', 'bc'));
});

test.each([
  ['App', { name: 'app', tag: 'default' }],
  ['default/app:v1.2', { name: 'default/app', tag: 'v1.2' }],
  ['team/app', { name: 'team/app', tag: 'default' }],
  ['app:', undefined],
  ['../app', undefined],
])('the template reference %s', (text, expected) => {
  expect(parseTemplateReference(text)).toEqual(expected);
});

test('address ranges are aligned, and overlap when one holds the other', () => {
  expect(formatRange(parseRange('192.168.7.9/22'))).toBe('192.168.4.0/22');
  expect(overlaps(parseRange('10.0.0.0/8'), parseRange('10.255.255.255'))).toBe(true);
  expect(overlaps(parseRange('10.0.0.0/8'), parseRange('11.0.0.0/8'))).toBe(false);
});

test('calls with one key take turns, also after a failure, and other keys do not wait', async () => {
  const mutex = new KeyedMutex();
  const order = [];
  const gate = Promise.withResolvers();
  const first = mutex.run('a', () => gate.promise);
  const second = mutex.run('a', async () => order.push('second'));
  await mutex.run('b', async () => order.push('other'));
  gate.reject(new Error('failed'));
  await expect(first).rejects.toThrow('failed');
  await second;
  expect(order).toEqual(['other', 'second']);
});

test("the version is the package's", () => {
  expect(VERSION).toBe(JSON.parse(readFileSync(new URL('../../package.json', import.meta.url), 'utf8')).version);
});

test('serving plain HTTP beyond loopback must be asked for', () => {
  expect(() => parseSettings({ AENV_BIND: '0.0.0.0' })).toThrow('AENV_ALLOW_PLAIN_HTTP');
  expect(parseSettings({ AENV_BIND: '0.0.0.0', AENV_ALLOW_PLAIN_HTTP: 'true' }).bind).toBe('0.0.0.0');
});

test("variables that release 0.1.0 mixed with a sandbox's own never pass for a build's", () => {
  const secret = new ClusterSecret('s'.repeat(32));
  const guest = { sealedEnv: secret.encrypt({ TOKEN: 'secret' }) };
  const [ofBuild, ofSandbox] = [{ id: 'a' }, { id: 'b', owner: randomId() }];
  expect(sealedBuildEnvOf({ guest, disk: [ofBuild] })).toBe(guest.sealedEnv);
  const builtOnSnapshot = { guest, disk: [ofSandbox, ofBuild] };
  expect(sealedBuildEnvOf(builtOnSnapshot)).toBeUndefined();
  expect(withEnv(secret, builtOnSnapshot)).toMatchObject({ sealedBuildEnv: '', lacksBuildEnv: true });
});
