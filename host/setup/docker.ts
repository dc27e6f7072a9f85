// The image of the template `docker`. Its packages are only unpacked and configured here: no engine starts on the host.
import { readFile } from 'node:fs/promises';
import { resolve } from 'node:path';
import { PACKAGE_ROOT } from '../../config/package-root.ts';
import { DOCKER_HELPER } from '../../domain/docker-template.ts';
import { ensureSystemFiles } from './base.ts';
import { checkCanAssemble, ensureProgramsLayer } from './image-layers.ts';
import type { SetupOptions } from './step.ts';

const HELPER_SOURCE = resolve(PACKAGE_ROOT, 'templates/docker/aenv-docker');

const SYSTEM = {
  // Debian 12 has Docker 20.10, without Buildx, and only the Compose that was written in Python.
  suite: 'trixie',
  packages: [
    ...['ca-certificates', 'curl', 'git', 'iproute2', 'less', 'ncurses-bin', 'netbase', 'procps', 'sudo', 'tzdata'],
    ...['docker.io', 'docker-buildx', 'docker-cli', 'docker-compose', 'iptables'],
  ],
  commands: [['usermod', '--append', '--groups=docker', 'user']],
};

/** The image's layers as tars, lowest first. When the cache has them, this needs no network. */
export async function ensureDockerLayers(options: SetupOptions): Promise<string[]> {
  checkCanAssemble();
  const helper = new Map([[DOCKER_HELPER.slice(1), await readFile(HELPER_SOURCE)]]);
  const step = { name: 'docker-helper', title: "Packing the Docker template's helper" };
  return [await ensureSystemFiles(options, 'docker', SYSTEM), await ensureProgramsLayer(options, step, helper)];
}
