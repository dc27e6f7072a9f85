// The template that `aenv docker` makes, and on which Compose stacks are built.

export const DOCKER_TEMPLATE = 'docker';

/** The default for that template and for stacks. */
export const DOCKER_SIZE = { cpuCount: 2, memoryMb: 2048 };

/** Its helper, `templates/docker/aenv-docker`. */
export const DOCKER_HELPER = '/usr/local/bin/aenv-docker';
