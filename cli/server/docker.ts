import { DOCKER_HELPER, DOCKER_SIZE } from '../../domain/docker-template.ts';
import { ensureDockerLayers } from '../../host/setup/docker.ts';
import { type AssembledOptions, buildAssembled } from './assembled.ts';

const COMMANDS = { startCmd: [DOCKER_HELPER, 'daemon'], readyCmd: [DOCKER_HELPER, 'ready'] };

export const buildDocker = (options: AssembledOptions): Promise<void> =>
  buildAssembled(ensureDockerLayers, COMMANDS, { ...DOCKER_SIZE, ...options });
