// Only a checkout has the console's sources and their packages. The package holds the result, which this makes for it.
import { join } from 'node:path';
import { build } from 'esbuild';
import { PACKAGE_ROOT } from '../../config/package-root.ts';
import type { ConsoleBundle } from './bundle.ts';

/** One script and one style sheet, so that the page can name the hash of all that it loads. */
export async function buildConsole(): Promise<ConsoleBundle> {
  const { outputFiles } = await build({
    absWorkingDir: PACKAGE_ROOT,
    entryPoints: { script: 'console/main.tsx', style: 'console/styles/index.css' },
    outdir: join(PACKAGE_ROOT, 'dist'),
    write: false,
    bundle: true,
    minify: true,
    format: 'esm',
    target: ['chrome123', 'firefox124', 'safari17.5'],
    define: { 'process.env.NODE_ENV': '"production"' },
    logLevel: 'silent',
  });
  const textOf = (ending: string): string => outputFiles.find(({ path }) => path.endsWith(ending))?.text ?? '';
  return { script: textOf('.js'), style: textOf('.css') };
}
