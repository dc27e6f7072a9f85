import { randomUUID } from 'node:crypto';
import { join, resolve } from 'node:path';
import { AenvError, messageOf } from '../domain/errors.ts';
import { hasNewerFormat } from '../domain/record.ts';
import type { Settings } from '../domain/settings.ts';
import { DirectoryStore } from './directory-store.ts';
import { isKey } from './key-rule.ts';
import { keys } from './keys.ts';
import type { ObjectStore } from './object-store.ts';

export type StoreSettings = Pick<Settings, 'home' | 'store' | 's3Endpoint'>;

const S3_URL = /^s3:\/\/([a-z0-9][a-z0-9.-]{1,61}[a-z0-9])(?:\/(.*))?$/;
const PROBES = 'probes/';

/** The fleet's record stands for the format of the whole store. */
async function refuseNewerStore(store: ObjectStore, name: string): Promise<void> {
  if (!hasNewerFormat((await store.get(keys.fleet))?.body.toString() ?? '')) return;
  const remedy = 'run that release, or restore a backup from before it';
  throw new AenvError('unsupported', `The store ${name} was written by a newer aenv; ${remedy}.`);
}

/** Names are safe from racing writers only where conditions hold, and some servers accept and ignore them. */
async function probe(store: ObjectStore, name: string): Promise<void> {
  // A read comes first, because some servers answer a write to a misspelt bucket by making it.
  await store.list(PROBES)[Symbol.asyncIterator]().next();
  await refuseNewerStore(store, name);
  const key = `${PROBES}${randomUUID()}`;
  const isCreated = await store.put(key, 'first', null);
  try {
    const first = (await store.get(key))?.version ?? null;
    const conditionsHold =
      isCreated &&
      !(await store.put(key, 'exists', null)) &&
      (await store.put(key, 'second', first)) &&
      !(await store.put(key, 'stale', first));
    if (!conditionsHold) {
      const remedy = 'use a server that honours If-None-Match and If-Match';
      throw new AenvError('failed', `The store ${name} ignores conditional writes: ${remedy}.`);
    }
  } finally {
    await store.delete(key);
  }
}

async function openS3(url: string, endpoint?: string): Promise<ObjectStore> {
  const [, bucket, path = ''] = S3_URL.exec(url) ?? [];
  if (!bucket || (path && !isKey(path))) {
    const form = 'a directory or s3://bucket/prefix, with only letters, digits, "-", "_" and "." in the names';
    throw new AenvError('invalid', `AENV_STORE must be ${form}.`);
  }
  const [{ createS3Client }, { S3Store }] = await Promise.all([import('./s3-client.ts'), import('./s3-store.ts')]);
  const prefix = path && path.replace(/\/?$/, '/');
  const store = new S3Store(await createS3Client({ endpoint }), { bucket, prefix });
  await probe(store, url);
  return store;
}

async function openDirectory(root: string): Promise<ObjectStore> {
  const store = new DirectoryStore(root);
  await probe(store, root).catch((error: unknown) => {
    if (error instanceof AenvError && error.kind === 'unsupported') throw error;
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
    return openS3(store, s3Endpoint || environment.AWS_ENDPOINT_URL_S3 || environment.AWS_ENDPOINT_URL || undefined);
  }
  if (s3Endpoint !== undefined) {
    throw new AenvError('invalid', 'AENV_S3_ENDPOINT needs a store in S3: set AENV_STORE to s3://bucket/prefix.');
  }
  return openDirectory(resolve(store));
}
