import { stat } from 'node:fs/promises';
import { tmpdir } from 'node:os';
import { basename, dirname, join } from 'node:path';
import { readTextFile } from '../../config/text-file.ts';
import { InspectedImage } from '../../domain/builds/docker.ts';
import { AenvError } from '../../domain/errors.ts';
import { unlessMissing } from '../../util/errors.ts';
import { buildStack } from '../compose/build.ts';
import { shellQuoted } from '../dockerfile/commands.ts';
import { BuildContext } from '../dockerfile/context.ts';
import { parseDockerfile } from '../dockerfile/parse.ts';
import { planBuild, type PlanOptions, unusedArgs } from '../dockerfile/plan.ts';
import type { Api } from './api.ts';
import { checkName, submit, type SubmitOptions } from './builds.ts';
import { loginFor } from './logins.ts';
import { note } from './output.ts';
import { withProgress } from './progress.ts';
import { withScratch } from './scratch.ts';
import { mountedSecrets, readSecrets } from './secrets.ts';
import { Uploads } from './uploads.ts';

export interface BuildOptions extends SubmitOptions {
  file?: string;
  image?: string;
  target?: string;
  buildArg?: string[];
  secret?: string[];
  cache?: boolean;
  compose?: string[];
  profile?: string[];
  env?: string[];
}

/** With `--init`, that is running already. */
const INIT_PROGRAM = /^(\/usr)?\/(sbin\/init|(bin|lib\/systemd)\/systemd)$/;

/** `path` is a Dockerfile, whose folder is then the context, or it is the context. */
async function locate(path: string, file: string | undefined): Promise<{ folder: string; dockerfile: string }> {
  const isFolder = (await unlessMissing(stat(path)))?.isDirectory();
  if (file !== undefined && !isFolder)
    throw new AenvError('invalid', `With --file, ${path} must be the context's folder.`);
  const dockerfile = isFolder ? (file ?? join(path, 'Dockerfile')) : path;
  if (!(await unlessMissing(stat(dockerfile)))) {
    throw new AenvError('not-found', `${dockerfile} does not exist; give the path of a Dockerfile.`);
  }
  return { folder: isFolder ? path : dirname(path), dockerfile };
}

/** As under Docker, a name alone takes its value from the environment. */
function buildArgsOf(given: string[], env: NodeJS.ProcessEnv): Map<string, string> {
  const args = new Map<string, string>();
  for (const text of given) {
    const [name = '', ...rest] = text.split('=');
    const value = rest.length > 0 ? rest.join('=') : env[name];
    if (value !== undefined) args.set(name, value);
  }
  return args;
}

export async function build(api: Api, path: string | undefined, options: BuildOptions): Promise<void> {
  const { compose, profile, env } = options;
  if (compose && path === undefined) {
    return buildStack(api, { ...options, compose, variables: buildArgsOf(env ?? [], process.env) });
  }
  if (compose || path === undefined) throw new AenvError('invalid', 'Give either a Dockerfile or --compose.');
  if (profile ?? env) throw new AenvError('invalid', '--profile and --env need --compose.');
  checkName(options.name);
  const { folder, dockerfile } = await locate(path, options.file);
  const file = parseDockerfile(await readTextFile(dockerfile), basename(dockerfile));
  const context = await BuildContext.open(folder, dockerfile);
  const buildArgs = buildArgsOf(options.buildArg ?? [], process.env);
  const secrets = await readSecrets(options.secret ?? [], process.env);

  const triggers: string[] = [];
  const inspect: PlanOptions['inspect'] = async (image) => {
    const login = await loginFor(image, process.env);
    const inspected = await api.post('/images/inspect', { image, login }, InspectedImage);
    triggers.push(...(inspected.onBuild ?? []));
    return { ...inspected, login };
  };
  await withScratch(join(tmpdir(), 'aenv-build-'), async (scratch) => {
    const uploads = new Uploads(scratch);
    const { image, target } = options;
    const plan = await withProgress(`Reading ${dockerfile} and its files`, () =>
      planBuild(file, { context, uploads, inspect, buildArgs, image, target }),
    );
    for (const name of unusedArgs(file, buildArgs, triggers)) {
      note(`Warning: no ARG declares ${name}, so it has no effect.`);
    }
    if (options.init && INIT_PROGRAM.test([plan.startCmd ?? []].flat()[0] ?? '')) plan.startCmd = undefined;
    if (plan.startCmd && options.startCmd === undefined) {
      const command = shellQuoted([plan.startCmd].flat());
      note(`The template will start the Dockerfile's command, unless you give --start-cmd '': ${command}`);
    }
    const force = options.cache === false || undefined;
    await submit(api, { ...plan, force, secrets: mountedSecrets(plan, secrets) }, uploads, options);
  });
}
