import { randomBytes } from 'node:crypto';
import { hostname } from 'node:os';
import { join } from 'node:path';
import { z } from 'zod';
import { HostName } from '../domain/names.ts';
import { FORMAT, Format } from '../domain/record.ts';
import { readRecord, replaceFile } from '../store/files.ts';

const Identity = z.object({ format: Format, name: HostName });

/** The name belongs to the home, because it stands for the snapshots that only this home holds. */
export async function hostNameOf(directory: string): Promise<string> {
  const path = join(directory, 'identity.json');
  const known = await readRecord(path, Identity);
  if (known) return known.name;
  const machine = /[a-z0-9][a-z0-9-]{0,40}/.exec(hostname().toLowerCase())?.[0] ?? 'host';
  const name = `${machine}-${randomBytes(3).toString('hex')}`;
  await replaceFile(path, JSON.stringify({ format: FORMAT, name }), { durable: true });
  return name;
}
