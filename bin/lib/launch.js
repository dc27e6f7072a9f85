// Everything in bin/ runs before Node has been checked or packages installed: Node 12 and its own modules only.
import fs from 'fs';
import Module from 'module';
import os from 'os';
import path from 'path';
import { fileURLToPath, pathToFileURL } from 'url';
import { endWithParent, runAttached } from './attached.js';
import { ensureDependencies } from './dependencies.js';
import { ensureNode, isSuitable } from './node.js';
import { SetupError } from './steps.js';

export const root = path.resolve(fileURLToPath(import.meta.url), '../../..');
/** npm never packs the lock file. */
export const isCheckout = fs.existsSync(path.join(root, 'package-lock.json'));

/** host/setup has the same rule. */
function cacheDir() {
  if (process.env.AENV_CACHE_DIR) return path.resolve(process.env.AENV_CACHE_DIR);
  if (process.getuid && process.getuid() === 0) return '/var/cache/aenv';
  return path.join(process.env.XDG_CACHE_HOME || path.join(os.homedir(), '.cache'), 'aenv');
}

async function start(entry, packages) {
  // Under our own scripts npm stands between the user and us, and a `kill -9` of it must not leave us behind.
  if ((process.env.npm_lifecycle_script || '').startsWith('exec node bin/')) {
    delete process.env.npm_lifecycle_script;
    endWithParent();
  }
  if (process.platform === 'linux') {
    // `su` and cron leave out the folders of `ip`, `nft` and `mke2fs`.
    const folders = (process.env.PATH || '/usr/bin:/bin').split(':');
    process.env.PATH = [...new Set([...folders, '/usr/sbin', '/sbin'])].join(':');
  }

  if (!isSuitable(process, entry.endsWith('.ts'))) {
    const bin = await ensureNode(cacheDir());
    const env = { ...process.env, PATH: `${bin}${path.delimiter}${process.env.PATH}` };
    const { status } = await runAttached(path.join(bin, 'node'), process.argv.slice(1), { env });
    process.exit(status);
  }
  if (isCheckout) await ensureDependencies(root, { development: packages === 'development' });
  Module.enableCompileCache(path.join(cacheDir(), 'compiled'));
  const { main } = await import(pathToFileURL(path.join(root, entry)).href);
  await main(process.argv.slice(2));
}

/** Calls the `main` of `entry` with the arguments after the script's name, under a Node that can run it. */
export function launch(entry, { packages = 'production' } = {}) {
  start(entry, packages).catch((error) => {
    console.error(error instanceof SetupError || error.name === 'AenvError' ? error.message : error);
    process.exit(1);
  });
}
