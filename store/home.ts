import { spawn } from 'node:child_process';
import { randomBytes } from 'node:crypto';
import { once } from 'node:events';
import { openSync } from 'node:fs';
import { glob, readFile } from 'node:fs/promises';
import { dirname, join } from 'node:path';
import { z } from 'zod';
import type { Settings } from '../config/settings/schema.ts';
import { AenvError } from '../domain/errors.ts';
import { FORMAT, Format, hasNewerFormat } from '../domain/record.ts';
import { unlessMissing } from '../util/errors.ts';
import { privateFolder, readRecord, replaceFile } from './files.ts';

/** How the server was last started, so that `aenv env` need not be given the same settings. */
const LastStart = z.object({
  format: Format,
  port: z.int(),
  temporalPort: z.int(),
  keyWasGiven: z.boolean(),
  bind: z.string().default('127.0.0.1'),
  tlsCert: z.string().optional(),
  tlsCa: z.string().optional(),
  domain: z.string().optional(),
});
export type LastStart = z.infer<typeof LastStart>;

export type SecretName = 'api-key' | 'cluster-secret';

/** The records that a start reads or replaces. A release that changes the home's layout raises one's format. */
const START_RECORDS = ['*.json', 'host/*.json', 'host/ledger/open/*.json', 'store/*.json'];

async function refuseNewerHome(home: string): Promise<void> {
  for await (const name of glob(START_RECORDS, { cwd: home })) {
    if (!hasNewerFormat((await unlessMissing(readFile(join(home, name), 'utf8'))) ?? '')) continue;
    const remedy = 'run that release, or restore a backup from before it';
    throw new AenvError('unsupported', `${join(home, name)} was written by a newer aenv; ${remedy}.`);
  }
}

/** Holds the home until this process ends, however it ends. A newer release's is refused before anything is written. */
export async function lockHome(home: string): Promise<void> {
  await refuseNewerHome(home);
  const descriptor = openSync(join(await privateFolder(home), 'lock'), 'a', 0o600);
  // The lock belongs to the open file, which stays open here after `flock` has exited.
  const flock = spawn('flock', ['--timeout', '2', '3'], { stdio: ['ignore', 'ignore', 'inherit', descriptor] });
  const [status] = (await once(flock, 'exit')) as [number];
  if (status !== 0) throw new AenvError('conflict', `Another aenv is using ${home}; stop it, or set AENV_HOME.`);
}

export const secretPath = (home: string, name: SecretName): string => join(home, 'secrets', name);

export async function readSecret(home: string, name: SecretName): Promise<string | undefined> {
  const secret = (await unlessMissing(readFile(secretPath(home, name), 'utf8')))?.trim();
  if (secret === '') throw new AenvError('invalid', `${secretPath(home, name)} is empty; restore it, or delete it.`);
  return secret;
}

export async function ensureSecret(home: string, name: SecretName): Promise<string> {
  const known = await readSecret(home, name);
  if (known !== undefined) return known;
  // Older E2B SDKs refuse a key of any other form.
  const secret = (name === 'api-key' ? 'e2b_' : '') + randomBytes(name === 'api-key' ? 20 : 32).toString('hex');
  const path = secretPath(home, name);
  await privateFolder(dirname(path));
  await replaceFile(path, `${secret}\n`, { durable: true });
  return secret;
}

export const readLastStart = (home: string): Promise<LastStart | undefined> =>
  readRecord(join(home, 'serve.json'), LastStart);

export function recordStart({
  home,
  port,
  temporalPort,
  apiKey,
  bind,
  tlsCert,
  tlsCa,
  domain,
}: Settings): Promise<void> {
  const record: LastStart = {
    format: FORMAT,
    port,
    temporalPort,
    keyWasGiven: apiKey !== undefined,
    bind,
    tlsCert,
    tlsCa,
    domain,
  };
  return replaceFile(join(home, 'serve.json'), JSON.stringify(record), { durable: true });
}
