// Finds what a Compose project asks for and a sandbox cannot give.
import { posix } from 'node:path';
import { AenvError } from '../../domain/errors.ts';
import { AGENT_PORT, ENVD_PORT } from '../../domain/guest.ts';
import { isOwnPlatform } from '../dockerfile/plan.ts';
import type { Build, Model, Resource, Service } from './model.ts';
import { localPath, type Project } from './project.ts';

/** The guest has these of its own, and they serve the same purpose. */
const GUEST_PATHS = ['/var/run/docker.sock', '/run/docker.sock', '/etc/localtime'];
const DRIVERS: Partial<Record<string, string>> = { volumes: 'local', networks: 'bridge' };
const NO_DEVICES = "a sandbox has none of the host's devices or GPUs; remove it";

type Problem = [key: string, reason: string];
/** A path that a key names, which has to be in the project. */
type Need = { key: string; path: string };
type Findings = Generator<Problem | Need>;

function* inPlatforms(key: string, platforms: string[]): Findings {
  for (const platform of platforms) {
    if (!isOwnPlatform(platform)) yield [key, `sandboxes are linux/amd64, not ${platform}; remove it`];
  }
}

function* inContext(key: string, context: string): Findings {
  if (/^(\w[\w+.-]*:\/\/|git@|github\.com\/)/.test(context)) yield [key, 'it is remote; copy it into the project'];
  else yield { key, path: context };
}

function* inBuild(build: Build): Findings {
  yield* inContext('build.context', build.context);
  if (posix.isAbsolute(build.context) && !build.dockerfile_inline) {
    yield { key: 'build.dockerfile', path: posix.resolve(build.context, build.dockerfile) };
  }
  for (const context of Object.values(build.additional_contexts)) {
    if (!context.startsWith('docker-image://')) yield* inContext('build.additional_contexts', context);
  }
  yield* inPlatforms('build.platforms', build.platforms);
  if (build.ssh.length > 0) yield ['build.ssh', 'a build reaches no SSH agent; remove it'];
}

function* inResource(key: string, name: string, resource: Resource | undefined): Findings {
  if (!resource) return;
  const { external, driver, driver_opts: options, file } = resource;
  if (external) yield [key, `"${name}" is external, and a sandbox has only what the project makes; remove "external"`];
  if (driver && driver !== DRIVERS[key]) yield [key, `"${name}" has the driver ${driver}; use the default one`];
  if (file) yield { key, path: file };
  if (options.device && /\br?bind\b/.test(options.o ?? '')) yield { key, path: options.device };
}

function* inResources({ volumes, networks, secrets, configs, build }: Service, model: Model): Findings {
  for (const { type, source = '' } of volumes) {
    if (type === 'volume') yield* inResource('volumes', source, model.volumes[source]);
    else if (type !== 'bind' && type !== 'tmpfs') yield ['volumes', `the type ${type} is not supported; remove it`];
    else if (type === 'bind' && !GUEST_PATHS.includes(source)) yield { key: 'volumes', path: source };
  }
  for (const name of Object.keys(networks)) yield* inResource('networks', name, model.networks[name]);
  for (const { source } of secrets) yield* inResource('secrets', source, model.secrets[source]);
  for (const { source } of build?.secrets ?? []) yield* inResource('build.secrets', source, model.secrets[source]);
  for (const { source } of configs) yield* inResource('configs', source, model.configs[source]);
}

function* inService(service: Service, model: Model): Findings {
  const { build, runtime = 'runc' } = service;
  yield* inPlatforms('platform', [service.platform ?? '']);
  if (build) yield* inBuild(build);
  yield* inResources(service, model);
  for (const key of ['devices', 'gpus'] as const) if (service[key].length > 0) yield [key, NO_DEVICES];
  if (service.deploy?.resources?.reservations?.devices.length) {
    yield ['deploy.resources.reservations.devices', NO_DEVICES];
  }
  // The guest's Compose would read these, and then ignore them.
  for (const key of ['post_start', 'pre_stop'] as const) {
    if (service[key].length > 0) yield [key, "hooks are not supported; move it into the service's command"];
  }
  if (runtime !== 'runc') yield ['runtime', `a sandbox has only runc, not ${runtime}; remove it`];

  const foreign = 'it names a container that is not in the project; name a service';
  if (service.external_links.length > 0) yield ['external_links', foreign];
  for (const key of ['network_mode', 'ipc', 'pid', 'volumes_from'] as const) {
    if ([service[key]].flat().some((value) => value?.startsWith('container:'))) yield [key, foreign];
  }
  for (const port of [AGENT_PORT, ENVD_PORT]) {
    if (service.ports.some(({ published }) => published === String(port))) {
      yield ['ports', `${port} is aenv's own; publish another`];
    }
  }
}

/** Reports every problem at once. */
export async function checkModel(model: Model, project: Project): Promise<void> {
  const lines = new Set<string>();
  for (const [name, service] of Object.entries(model.services)) {
    for (const finding of inService(service, model)) {
      if (Array.isArray(finding)) lines.add(`Service ${name}: ${finding.join(': ')}.`);
      else if (!(await localPath(project, finding.path))) {
        const { key, path } = finding;
        const shown = path.startsWith('/home/user/') ? posix.relative(project.guestFolder, path) : path;
        lines.add(`Service ${name}: ${key}: ${shown} is outside the project's folder; move it there.`);
      }
    }
  }
  if (lines.size > 0) throw new AenvError('unsupported', [...lines].join('\n'));
}
