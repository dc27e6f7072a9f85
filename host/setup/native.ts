import { existsSync } from 'node:fs';
import { copyFile, link, readdir } from 'node:fs/promises';
import { basename, join, resolve } from 'node:path';
import { z } from 'zod';
import { PACKAGE_ROOT } from '../../config/package-root.ts';
import { ensureRust, RUST_TARGET } from './rust.ts';
import { crateDigest, mirrorSources, readSources } from './sources.ts';
import { ensureStep, exclusively, type SetupOptions } from './step.ts';

export const NATIVE_WORKSPACE = resolve(PACKAGE_ROOT, 'native');

export interface NativeOptions extends SetupOptions {
  /** @default the package's own native/ */
  workspace?: string;
}

const HOST_CRATES = ['blockd', 'convert', 'netns', 'volumed'];
// The agent runs in any image, so it may not depend on the image's C library.
const STATIC = { args: ['--target', RUST_TARGET], env: { RUSTFLAGS: '-C target-feature=+crt-static' } };
const DYNAMIC = { args: [], env: {} };

const CargoMessage = z.object({ executable: z.string().nullish() });

/** Builds the programs of `native/crates/<crate>` and returns their folder. */
async function ensureCrate(options: NativeOptions, crate: string): Promise<string> {
  const sources = await readSources(options.workspace ?? NATIVE_WORKSPACE);
  const linking = crate === 'agent' ? STATIC : DYNAMIC;
  const cargoDir = resolve(options.cacheDir, 'cargo');
  return ensureStep(options, {
    name: crate,
    title: `Building aenv-${crate}`,
    inputs: [crateDigest(sources, crate), linking],
    needs: () => ensureRust(options),
    build: ({ draft, run }, rust) =>
      exclusively(options, 'cargo', async () => {
        // Cargo goes by file times, which mean nothing between checkouts, so it builds a copy that only set-up writes.
        await mirrorSources(sources, join(cargoDir, 'source'));
        const flags = ['--release', '--locked', '--bins', '--message-format=json-render-diagnostics', ...linking.args];
        const messages = await run('cargo', ['build', ...flags], {
          cwd: join(cargoDir, 'source/crates', crate),
          env: { ...rust, ...linking.env, CARGO_TARGET_DIR: join(cargoDir, 'target') },
          capture: true,
        });
        for (const line of messages.split('\n')) {
          const { executable } = CargoMessage.parse(JSON.parse(line));
          if (executable) await copyFile(executable, join(draft, basename(executable)));
        }
      }),
  });
}

/** The path of `aenv-<crate>`. Only that crate and those it uses have to compile. */
export async function ensureNative(
  options: NativeOptions,
  crate: 'agent' | 'blockd' | 'convert' | 'volumed',
): Promise<string> {
  return join(await ensureCrate(options, crate), `aenv-${crate}`);
}

/** One folder with all the programs that run on the host. */
export async function ensureNativeDir(options: NativeOptions): Promise<string> {
  const workspace = options.workspace ?? NATIVE_WORKSPACE;
  const folders: string[] = [];
  for (const crate of HOST_CRATES) {
    if (existsSync(join(workspace, 'crates', crate))) folders.push(await ensureCrate(options, crate));
  }
  return ensureStep(options, {
    name: 'native',
    title: 'Collecting the native programs',
    inputs: folders.map((folder) => basename(folder)),
    async build({ draft }) {
      for (const folder of folders) {
        for (const name of await readdir(folder)) await link(join(folder, name), join(draft, name));
      }
    },
  });
}
