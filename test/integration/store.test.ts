import { randomUUID } from 'node:crypto';
import { readdirSync } from 'node:fs';
import { join } from 'node:path';
import { Readable } from 'node:stream';
import { ListMultipartUploadsCommand, ListObjectsV2Command } from '@aws-sdk/client-s3';
import { execa } from 'execa';
import { afterAll, beforeAll, beforeEach, describe, expect, test, vi } from 'vitest';
import { parseSettings } from '../../src/domain/settings.ts';
import { openStore } from '../../src/store/open-store.ts';
import { createS3Client } from '../../src/store/s3-client.ts';
import { PART_BYTES, S3Store } from '../../src/store/s3-store.ts';
import { startS3Proxy } from '../support/s3-proxy.ts';
import { S3_BUCKET, S3_LOGIN, S3_MISSING, TestS3 } from '../support/s3.ts';
import { folderWith } from '../support/setup.ts';
import { storeContract, textOf } from './store-contract.ts';

const open = (env) => openStore(parseSettings(env), env);
const failure = (kind, text) => ({ name: 'AenvError', kind, message: expect.stringContaining(text) });

// SeaweedFS warms up while the directory is tested.
let starting;
beforeAll(() => {
  starting = S3_MISSING ? undefined : TestS3.start();
  starting?.catch(() => undefined);
});
afterAll(async () => (await starting)?.destroy());
beforeEach(() => {
  vi.unstubAllEnvs();
  for (const [name, value] of Object.entries(S3_LOGIN)) vi.stubEnv(name, value);
});

describe('a directory', () => {
  storeContract(async () => open({ AENV_STORE: await folderWith() }));

  test('in the home is the default, and opening it loads no AWS code', async () => {
    const home = await folderWith();
    const script = `
      import { registerHooks } from 'node:module';
      registerHooks({ resolve: (name, context, next) => (name.includes('aws') && process.exit(9), next(name, context)) });
      const { openStore } = await import(${JSON.stringify(join(import.meta.dirname, '../../src/store/open-store.ts'))});
      await (await openStore({ home: process.argv[1] })).put('kept', '');`;
    await execa(process.execPath, ['--input-type=module', '-e', script, home]);
    expect(readdirSync(join(home, 'store'), { recursive: true }).sort()).toEqual(['kept', 'probes']);
  });

  test('that cannot be made is refused', async () => {
    const store = join(await folderWith({ file: '' }), 'file/store');
    await expect(open({ AENV_STORE: store })).rejects.toMatchObject(failure('failed', 'a writable directory'));
  });
});

test.each([
  [{ AENV_STORE: 's3://' }, 'AENV_STORE must be'],
  [{ AENV_STORE: 's3:/bucket' }, 'AENV_STORE must be'],
  [{ AENV_STORE: 's3://bucket/a/../b' }, 'AENV_STORE must be'],
  [{ AENV_STORE: 'gs://bucket' }, 'AENV_STORE must be'],
  [{ AENV_S3_ENDPOINT: 'http://127.0.0.1:1' }, 'needs a store in S3'],
  [{ AENV_STORE: 's3://bucket', AENV_S3_ENDPOINT: 'localhost:1' }, 'AENV_S3_ENDPOINT: must be a URL'],
])('the settings %j are refused', async (env, text) => {
  await expect((async () => open(env))()).rejects.toMatchObject(failure('invalid', text));
});

describe.skipIf(S3_MISSING)(`S3${S3_MISSING ? ` (${S3_MISSING})` : ''}`, () => {
  let s3;
  beforeAll(async () => void (s3 = await starting));

  const storeAt = async (endpoint, { prefix = `${randomUUID()}/`, silenceMs } = {}) =>
    new S3Store(await createS3Client({ endpoint, silenceMs }), { bucket: S3_BUCKET, prefix });

  /** One store, reached through a proxy and directly. */
  async function behind(handle, silenceMs) {
    const prefix = `${randomUUID()}/`;
    const store = await storeAt(await startS3Proxy(s3.endpoint, handle), { prefix, silenceMs });
    return { store, direct: await storeAt(s3.endpoint, { prefix }) };
  }

  const everyCall = (store) => [
    store.get('a'),
    store.size('a'),
    store.readRange('a', 1, 2),
    Array.fromAsync(store.list('d/')),
    store.put('b', 'new', null),
    store.upload('c', Readable.from(['uploaded'])),
    store.delete('e'),
  ];
  const errorsOf = (store) => Promise.all(everyCall(store).map((call) => call.catch((error) => error)));
  const twoParts = () => Readable.from([Buffer.alloc(PART_BYTES + 1)]);
  const isCompletion = ({ method, url }) => method === 'POST' && url.includes('uploadId=');

  describe('as a store', () => storeContract(() => storeAt(s3.endpoint)));

  describe('is opened', () => {
    test('below its prefix, by either variable, with or without a region', async () => {
      await (await open({ ...s3.env, AENV_STORE: `s3://${S3_BUCKET}/team/one/` })).put('a/b', 'x');
      const { Contents } = await s3.client.send(new ListObjectsV2Command({ Bucket: S3_BUCKET, Prefix: 'team/' }));
      expect(Contents.map(({ Key }) => Key).filter((key) => !key.endsWith('/'))).toEqual(['team/one/a/b']);

      vi.stubEnv('AWS_REGION', undefined);
      const whole = await open({ AENV_STORE: `s3://${S3_BUCKET}`, AWS_ENDPOINT_URL: s3.endpoint });
      expect(await textOf(whole, 'team/one/a/b')).toBe('x');
    });

    test('with the keys of a profile', async () => {
      const text = `[other]\naws_access_key_id=${S3_LOGIN.AWS_ACCESS_KEY_ID}\naws_secret_access_key=${S3_LOGIN.AWS_SECRET_ACCESS_KEY}\n`;
      vi.stubEnv('AWS_SHARED_CREDENTIALS_FILE', join(await folderWith({ keys: text }), 'keys'));
      vi.stubEnv('AWS_PROFILE', 'other').stubEnv('AWS_ACCESS_KEY_ID', undefined);
      expect(await (await open(s3.env)).put('a', '')).toBe(true);
    });

    test.each(['AWS_ACCESS_KEY_ID', 'AWS_SECRET_ACCESS_KEY'])('not with a wrong %s', async (name) => {
      vi.stubEnv(name, 'wrong');
      await expect(open(s3.env)).rejects.toMatchObject(failure('failed', 'check the AWS credentials'));
    });

    test('not without its bucket, and makes none', async () => {
      const env = { ...s3.env, AENV_STORE: 's3://absent/x' };
      await expect(open(env)).rejects.toMatchObject(failure('failed', 'does not exist: create it'));
      await expect(s3.client.send(new ListObjectsV2Command({ Bucket: 'absent' }))).rejects.toThrow();
    });

    test.each(['if-none-match', 'if-match'])('not on a server that ignores %s', async (header) => {
      // The header is signed, so the proxy cannot drop it; it gives the answer of a server that did.
      const endpoint = await startS3Proxy(s3.endpoint, ({ req, res, forward }) =>
        req.headers[header] ? forward((answer) => answer.resume().on('end', () => res.end())) : forward(),
      );
      const env = { ...s3.env, AENV_S3_ENDPOINT: endpoint };
      await expect(open(env)).rejects.toMatchObject(failure('failed', 'ignores conditional writes'));
    });
  });

  describe('in trouble', () => {
    test('serves every call through passing throttling', async () => {
      const seen = new Set();
      const { store, direct } = await behind(({ req, forward, refuse }) => {
        const call = req.headers['amz-sdk-invocation-id'];
        if (seen.has(call)) forward();
        else refuse(503, 'SlowDown');
        seen.add(call);
      });
      await Promise.all(['a', 'd/1', 'e'].map((key) => direct.put(key, 'text')));
      const [{ body }, ...rest] = await Promise.all(everyCall(store));
      expect([String(body), ...rest]).toEqual(['text', 4, Buffer.from('ex'), ['d/1'], true, undefined, undefined]);
      expect([await textOf(direct, 'b'), await textOf(direct, 'c')]).toEqual(['new', 'uploaded']);
      expect(await direct.get('e')).toBeUndefined();
    });

    test.each([
      ['throttles', ({ refuse }) => refuse(503, 'SlowDown'), '503'],
      ['hangs up', ({ res }) => res.destroy(), 'ECONNRESET'],
      ['is silent', () => undefined, 'timed out', 100],
    ])('is unavailable while it %s', async (_, misbehave, reason, silenceMs) => {
      vi.stubEnv('AWS_MAX_ATTEMPTS', '2');
      const { store } = await behind(misbehave, silenceMs);
      expect(await errorsOf(store)).toMatchObject(Array(7).fill(failure('unavailable', reason)));
    });

    test.each([
      ['stalls', () => undefined],
      ['breaks off', (res) => res.destroy()],
    ])('gives no part of an answer that %s', async (_, end) => {
      const { store } = await behind(({ res }) => {
        res.writeHead(206, { 'content-length': 10, 'content-range': 'bytes 0-9/10' }).write('half', () => end(res));
      }, 100);
      await expect(store.get('a')).rejects.toMatchObject({ kind: 'unavailable' });
      await expect(store.readRange('a', 0, 10)).rejects.toMatchObject({ kind: 'unavailable' });
    });

    test('never passes off the start of an object as a range of it', async () => {
      const { store } = await behind(({ res }) => res.end('whole object'));
      await expect(store.readRange('a', 6, 6)).rejects.toMatchObject(failure('failed', 'ignores byte ranges'));
    });

    test('asks again after a ConditionalRequestConflict, and learns who won', async () => {
      let conflicts = 2;
      const { store } = await behind(({ forward, refuse }) =>
        conflicts-- > 0 ? refuse(409, 'ConditionalRequestConflict') : forward(),
      );
      expect(await store.put('a', 'one', null)).toBe(true);
      conflicts = 1;
      expect([await store.put('a', 'two', null), await textOf(store, 'a')]).toEqual([false, 'one']);
      conflicts = Infinity;
      await expect(store.put('a', 'three', null)).rejects.toMatchObject(failure('unavailable', '409'));
    });

    test('knows its own conditional write when the answer was lost', async () => {
      let isLost = true;
      const { store } = await behind(({ res, forward }) => {
        forward(isLost ? () => res.destroy() : undefined);
        isLost = false;
      });
      expect(await store.put('a', 'same', null)).toBe(true);
      isLost = true;
      expect(await store.put('a', 'same', null)).toBe(false);
    });

    test.each([
      ['412', ({ forward }) => forward()],
      ['409', ({ refuse }) => refuse(409, 'ConditionalRequestConflict')],
    ])('lets an upload stand that overtook one in parts, answering %s', async (_, answer) => {
      const { store, direct } = await behind(async (exchange) => {
        if (!isCompletion(exchange.req)) return exchange.forward();
        await direct.put('a', 'first');
        answer(exchange);
      });
      await store.upload('a', twoParts());
      expect(await direct.size('a')).toBe('first'.length);
    });

    test('fails an upload whose parts a conflict voided, and leaves none behind', async () => {
      const { store, direct } = await behind(({ req, forward, refuse }) =>
        isCompletion(req) ? refuse(409, 'ConditionalRequestConflict') : forward(),
      );
      await expect(store.upload('a', twoParts())).rejects.toMatchObject(failure('unavailable', 'try again'));
      expect(await direct.size('a')).toBeUndefined();
      const { Uploads = [] } = await s3.client.send(new ListMultipartUploadsCommand({ Bucket: S3_BUCKET }));
      expect(Uploads).toEqual([]);
    });
  });
});
