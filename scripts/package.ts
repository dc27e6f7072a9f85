// Node does not run TypeScript from node_modules, so the package holds JavaScript in dist/, in which lines keep their
// numbers. It holds the console as a bundle, so it needs none of the console's packages.
import { glob, mkdir, readFile, rm, writeFile } from 'node:fs/promises';
import { stripTypeScriptTypes } from 'node:module';
import { dirname, join } from 'node:path';
import { buildConsole } from '../api/console/build.ts';
import { PACKAGED_BUNDLE } from '../api/console/bundle.ts';
import { root } from '../bin/lib/launch.js';
import { SOURCE_FOLDERS } from './folder-rule.js';

const RELATIVE_IMPORT = /(\b(?:from|import)\s*\(?\s*'\.\.?\/[^']*)\.ts'/g;

export async function main(): Promise<void> {
  const output = join(root, 'dist');
  await rm(output, { recursive: true, force: true });
  const folders = SOURCE_FOLDERS.filter((folder) => folder !== 'console');
  for await (const name of glob(`{${folders.join()}}/**/*.ts`, { cwd: root })) {
    const code = stripTypeScriptTypes(await readFile(join(root, name), 'utf8'));
    const path = join(output, name.replace(/\.ts$/, '.js'));
    await mkdir(dirname(path), { recursive: true });
    await writeFile(path, code.replace(RELATIVE_IMPORT, "$1.js'"));
  }
  await writeFile(PACKAGED_BUNDLE, JSON.stringify(await buildConsole()));
}
