// `aenv build --compose`.
import { tmpdir } from 'node:os';
import { join, posix } from 'node:path';
import { type DockerBuild, type StageStep, InspectedImage, type LoadedImage } from '../../domain/builds/docker.ts';
import { DOCKER_HELPER, DOCKER_SIZE, DOCKER_TEMPLATE } from '../../domain/docker-template.ts';
import { AenvError } from '../../domain/errors.ts';
import { parseTemplateReference } from '../../domain/template.ts';
import type { Api } from '../client/api.ts';
import { checkName, submit, type SubmitOptions } from '../client/builds.ts';
import { loginFor } from '../client/logins.ts';
import { withProgress } from '../client/progress.ts';
import { withScratch } from '../client/scratch.ts';
import { Uploads } from '../client/uploads.ts';
import { checkModel } from './check.ts';
import { at, planImages, type WantedImage } from './images.ts';
import { checkHoldsNoLogins, itemsOf, openProject, type Project } from './project.ts';
import { resolveModel } from './resolve.ts';

const OVERRIDE_FILE = '/etc/aenv/compose.override.json';
const WITH_DAEMON = [DOCKER_HELPER, 'with-daemon'];

export interface ComposeOptions extends SubmitOptions {
  compose: string[];
  profile?: string[];
  /** What Compose would otherwise find in the shell's environment. */
  variables: Map<string, string>;
  cache?: boolean;
}

interface Stack {
  project: Project;
  variables: Record<string, string>;
  images: LoadedImage[];
  builds: boolean;
  /** A service has asked to be built anew each time. */
  noCache: boolean;
  projectHash: string;
  overrideHash: string;
}

/** With these, a plain `docker compose` in a sandbox means the same stack. */
function variablesOf({ guestFolder, files }: Project, options: ComposeOptions): Record<string, string> {
  return {
    ...Object.fromEntries(options.variables),
    COMPOSE_FILE: files.map((file) => posix.join(guestFolder, file)).join(':'),
    ...(options.profile && { COMPOSE_PROFILES: options.profile.join() }),
  };
}

/** Its digest is then part of the step, so a tag that has moved misses the cache. */
const pin = (api: Api, { place, image, tag }: WantedImage): Promise<LoadedImage> =>
  at(place, async () => {
    const login = await loginFor(image, process.env);
    return { image: (await api.post('/images/inspect', { image, login }, InspectedImage)).image, login, tag };
  });

/** The images come first, so that an edit of the project does not load them again. */
function planOf({ project, variables, images, builds, projectHash, overrideHash }: Stack): DockerBuild {
  const load: StageStep = { type: 'LOAD', label: 'Load the images', argv: [...WITH_DAEMON, 'docker', 'load'], images };
  const argv = [...WITH_DAEMON, 'docker', 'compose', '--progress=plain', 'build'];
  const build: StageStep = { type: 'RUN', label: 'Build the services', argv, buildArgs: {} };
  const copy = (label: string, filesHash: string, dest: string, owner?: string): StageStep => {
    return { type: 'COPY', label, from: { filesHash }, sources: ['.'], dest, owner };
  };
  const steps: StageStep[] = [
    ...(images.length > 0 ? [load] : []),
    copy('Copy the project', projectHash, project.guestFolder, 'user'),
    copy('Turn off pulls', overrideHash, posix.dirname(OVERRIDE_FILE)),
    { type: 'WORKDIR', label: `WORKDIR ${project.guestFolder}`, path: project.guestFolder },
    { type: 'ENV', label: '', variables: { ...variables, COMPOSE_FILE: `${variables.COMPOSE_FILE}:${OVERRIDE_FILE}` } },
    ...(builds ? [build] : []),
  ];
  return {
    stages: [{ from: { template: DOCKER_TEMPLATE }, steps }],
    startCmd: [DOCKER_HELPER, 'up'],
    readyCmd: [DOCKER_HELPER, 'is-up'],
  };
}

export async function buildStack(api: Api, options: ComposeOptions): Promise<void> {
  checkName(options.name);
  if (parseTemplateReference(options.name)?.name.replace(/^default\//, '') === DOCKER_TEMPLATE) {
    throw new AenvError('invalid', `Stacks are built on the template "${DOCKER_TEMPLATE}"; give another --name.`);
  }
  const project = await openProject(options.compose);
  await checkHoldsNoLogins(project, process.env);
  const variables = variablesOf(project, options);
  await withScratch(join(tmpdir(), 'aenv-compose-'), async (scratch) => {
    const uploads = new Uploads(scratch);
    const stack = await withProgress(`Reading ${project.files.join(', ')}`, async (): Promise<Stack> => {
      const projectHash = await uploads.addItems(await itemsOf(project));
      const archive = uploads.paths.get(projectHash) ?? '';
      const model = await resolveModel(api, project, archive, { ...variables, PWD: project.guestFolder });
      await checkModel(model, project);
      const { wanted, override } = await planImages(model, project);
      return {
        project,
        variables,
        images: await Promise.all(wanted.map((image) => pin(api, image))),
        builds: Object.values(model.services).some(({ build }) => build),
        noCache: Object.values(model.services).some(({ build }) => build?.no_cache),
        projectHash,
        overrideHash: await uploads.addItems([{ name: posix.basename(OVERRIDE_FILE), text: override }]),
      };
    });
    const force = options.cache === false || stack.noCache || undefined;
    await submit(api, { ...planOf(stack), force }, uploads, { ...DOCKER_SIZE, ...options });
  });
}
