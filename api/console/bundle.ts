import { createHash } from 'node:crypto';
import { glob, readFile } from 'node:fs/promises';
import { dirname, join } from 'node:path';
import { z } from 'zod';
import { PACKAGE_ROOT } from '../../config/package-root.ts';
import { privateFolder, replaceFile } from '../../store/files.ts';

const ConsoleBundle = z.object({ script: z.string(), style: z.string() });
export type ConsoleBundle = z.infer<typeof ConsoleBundle>;

export const PACKAGED_BUNDLE = join(PACKAGE_ROOT, 'dist/console.json');
const SOURCES = ['{console,domain,util}/**/*.{ts,tsx,css,json}', 'api/console/build.ts', 'package-lock.json'];

const readBundle = async (path: string): Promise<ConsoleBundle> =>
  ConsoleBundle.parse(JSON.parse(await readFile(path, 'utf8')));

async function sourceDigest(): Promise<string> {
  const hash = createHash('sha256');
  const names: string[] = [];
  for await (const name of glob(SOURCES, { cwd: PACKAGE_ROOT })) names.push(name);
  const contents = await Promise.all(names.sort().map((name) => readFile(join(PACKAGE_ROOT, name))));
  for (const content of contents) hash.update(content);
  return hash.digest('hex').slice(0, 16);
}

/** In a checkout it is built, and cached where that is possible: an API server needs no disk. */
export async function consoleBundle(cacheDir: string): Promise<ConsoleBundle> {
  if (import.meta.filename.endsWith('.js')) return readBundle(PACKAGED_BUNDLE);
  const path = join(cacheDir, 'console', `${await sourceDigest()}.json`);
  const cached = await readBundle(path).catch(() => undefined);
  if (cached) return cached;
  const bundle = await (await import('./build.ts')).buildConsole();
  await privateFolder(dirname(path))
    .then(() => replaceFile(path, JSON.stringify(bundle)))
    .catch(() => undefined);
  return bundle;
}
