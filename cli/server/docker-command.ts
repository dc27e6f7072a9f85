import type { Command } from 'commander';
import { DOCKER_TEMPLATE } from '../../domain/docker-template.ts';
import type { SubmitOptions } from '../client/builds.ts';
import { addResourceOptions } from '../client/resources.ts';

export function addDockerCommand(program: Command): void {
  addResourceOptions(program.command('docker'))
    .description('assemble an image that runs Docker here, and make it a template')
    .option('--name <name>', "the template's name", DOCKER_TEMPLATE)
    .action(async (options: SubmitOptions) => (await import('./docker.ts')).buildDocker(options));
}
