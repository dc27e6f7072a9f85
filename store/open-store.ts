import { randomUUID } from 'node:crypto';
import { join, resolve } from 'node:path';
import type { Settings } from '../config/settings/schema.ts';
import { AenvError, isKind } from '../domain/errors.ts';
import { hasNewerFormat } from '../domain/record.ts';
import { messageOf } from '../util/errors.ts';
import { DirectoryStore } from './directory-store.ts';
import { isKey } from './key-rule.ts';
import { keys } from './keys.ts';
import type { ObjectStore } from './object-store.ts';
import type { S3ClientOptions } from './s3-client.ts';

export type StoreSettings = Pick<Settings, 'home' | 'store' | 's3Endpoint'>;

const S3_URL = /^s3:\/\/([a-z0-9][a-z0-9.-]{1,61}[a-z0-9])(?:\/(.*))?$/;
const PROBES = 'probes/';

/** The fleet's record stands for the format of the whole store. */
async function refuseNewerStore(store: ObjectStore, name: string): Promise<void> {
  if (!hasNewerFormat((await store.get(keys.fleet))?.body.toString() ?? '')) return;
  const remedy = 'run that release, or restore a backup from before it';
  throw new AenvError('unsupported', `The store ${name} was written by a newer aenv; ${remedy}.`);
}

/** Checks one condition on an object of its own, because R2 takes only one write a second to a key. */
async function withProbe(
  store: ObjectStore,
  holds: (key: string, version: string) => Promise<boolean>,
): Promise<boolean> {
  const key = `${PROBES}${randomUUID()}`;
  const isCreated = await store.put(key, 'first', null);
  try {
    return isCreated && (await holds(key, (await store.get(key))?.version ?? ''));
  } finally {
    await store.delete(key);
  }
}

/** A version of the same form, since a server may refuse a malformed one instead of comparing it. */
const otherThan = (version: string): string => version.replace(/\w/, (first) => (first === '0' ? '1' : '0'));

/** Names are safe from racing writers only where conditions hold, and some servers accept and ignore them. */
async function probe(store: ObjectStore, name: string): Promise<void> {
  // A read comes first, because some servers answer a write to a misspelt bucket by making it.
  await store.list(PROBES)[Symbol.asyncIterator]().next();
  await refuseNewerStore(store, name);
  const results = await Promise.all([
    withProbe(store, async (key) => !(await store.put(key, 'exists', null))),
    withProbe(store, (key, version) => store.put(key, 'current', version)),
    withProbe(store, async (key, version) => !(await store.put(key, 'stale', otherThan(version)))),
  ]);
  if (results.every(Boolean)) return;
  const remedy = 'use a server that honours If-None-Match and If-Match';
  throw new AenvError('failed', `The store ${name} ignores conditional writes: ${remedy}.`);
}

async function openS3(url: string, options: S3ClientOptions): Promise<ObjectStore> {
  const [, bucket, path = ''] = S3_URL.exec(url) ?? [];
  if (!bucket || (path && !isKey(path))) {
    const form = 'a directory or s3://bucket/prefix, with only letters, digits, "-", "_" and "." in the names';
    throw new AenvError('invalid', `AENV_STORE must be ${form}.`);
  }
  const [{ createS3Client }, { S3Store }] = await Promise.all([import('./s3-client.ts'), import('./s3-store.ts')]);
  const prefix = path && path.replace(/\/?$/, '/');
  const store = new S3Store(await createS3Client(options), { bucket, prefix });
  await probe(store, url);
  return store;
}

async function openDirectory(root: string): Promise<ObjectStore> {
  const store = new DirectoryStore(root);
  await probe(store, root).catch((error: unknown) => {
    if (isKind(error, 'unsupported')) throw error;
    const remedy = 'set AENV_STORE to a writable directory on a file system with hard links';
    throw new AenvError('failed', `The store ${root} cannot be used (${messageOf(error)}): ${remedy}.`, {
      cause: error,
    });
  });
  return store;
}

/** Opens the store that the settings name, and checks that it works. One that is only down is an `unavailable` error. */
export async function openStore(
  { home, store = join(home, 'store'), s3Endpoint }: StoreSettings,
  environment: NodeJS.ProcessEnv = process.env,
): Promise<ObjectStore> {
  if (/^\w+:\//.test(store)) {
    const endpoint = s3Endpoint || environment.AWS_ENDPOINT_URL_S3 || environment.AWS_ENDPOINT_URL || undefined;
    return openS3(store, { endpoint, env: environment });
  }
  if (s3Endpoint !== undefined) {
    throw new AenvError('invalid', 'AENV_S3_ENDPOINT needs a store in S3: set AENV_STORE to s3://bucket/prefix.');
  }
  return openDirectory(resolve(store));
}
