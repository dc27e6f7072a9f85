// A Compose project of a web service and Redis, and the images that it needs.
import { cp, readFile, readlink, symlink as link } from 'node:fs/promises';
import { dirname, join, resolve } from 'node:path';
import { bootstrap, BOOTSTRAP_PACKAGES } from '../../host/setup/debian.ts';
import { ensureDockerLayers } from '../../host/setup/docker.ts';
import { ensurePackages, ensureStep } from '../../host/setup/index.ts';
import { packTree } from '../../host/setup/trees.ts';
import { busyboxLayer, busyboxProgram, DOCKER_PATH } from './image-systems.ts';
import { image, layer } from './images.ts';
import type { TestRegistry } from './registry.ts';
import { registryProgram, setupOptions } from './toolchain.ts';

const LOADER = '/lib64/ld-linux-x86-64.so.2';

/** A tar of Debian's Redis server and the libraries that it loads. */
async function redisFiles(): Promise<string> {
  const folder = await ensureStep(setupOptions, {
    name: 'redis',
    title: 'Fetching Redis',
    inputs: 'redis-tools',
    needs: () => ensurePackages(setupOptions, BOOTSTRAP_PACKAGES),
    async build(job) {
      const root = await bootstrap(job, ['--variant=extract', '--include=redis-tools']);
      // One program is both, by the name that it is called.
      await link('redis-check-rdb', join(root, 'usr/bin/redis-server'));
      const loaded = await job.run('chroot', [root, LOADER, '--list', '/usr/bin/redis-server'], { capture: true });
      const files = ['/usr/bin/redis-server', ...loaded.match(/\/\S+(?= \(0x)/g)];
      for (const file of files) {
        // Some links are absolute, and would lead to this machine's files.
        const target = await readlink(join(root, file)).catch(() => file);
        await cp(join(root, resolve(dirname(file), target)), join(job.scratch, 'files', file));
      }
      await packTree(job, join(job.scratch, 'files'), join(job.draft, 'files.tar'));
    },
  });
  return join(folder, 'files.tar');
}

export async function setUpStack(): Promise<void> {
  await ensureDockerLayers(setupOptions);
  await registryProgram();
  await busyboxProgram();
  await redisFiles();
}

/** Pushes what Docker Hub would call `busybox:1` and `redis:7`, and returns the first. */
export async function pushStackImages(registry: TestRegistry) {
  const system = await busyboxLayer();
  const busybox = image([system], { Env: [DOCKER_PATH], Cmd: ['sh'] });
  const redis = layer(await readFile(await redisFiles()), 'zstd');
  await registry.push('library/busybox:1', busybox);
  const command = ['redis-server', '--protected-mode', 'no'];
  await registry.push('library/redis:7', image([system, redis], { Env: [DOCKER_PATH], Cmd: command }));
  return busybox;
}

/** `GET /cgi-bin/count` on port 8080 raises a number in Redis, which a one-shot service has set to `START`. */
export const STACK_FILES = {
  'compose.yaml': `
services:
  db:
    image: redis:7
    pull_policy: always
    healthcheck:
      test: echo PING | nc localhost 6379 | grep PONG
      interval: 1h
      timeout: 1m
      start_period: 5m
      start_interval: 2s
  migrate:
    image: busybox:1
    command: sh -c 'echo SET count \${START} | nc db 6379 | grep OK'
    depends_on:
      db: { condition: service_healthy }
  web:
    build: web
    ports: ['8080:80']
    volumes: ['./pages:/www/pages:ro']
    healthcheck:
      test: wget -q -O - localhost/pages/hello
      interval: 1h
      timeout: 1m
      start_period: 5m
      start_interval: 2s
    depends_on:
      migrate: { condition: service_completed_successfully }
  debugger:
    image: not-in-the-registry
    profiles: [debug]
`,
  '.env': 'START=40\n',
  'pages/hello': 'hello\n',
  'web/Dockerfile': 'ARG BASE=busybox:1\nFROM $BASE\nCOPY count /www/cgi-bin/\nCMD ["httpd", "-f", "-h", "/www"]\n',
  'web/count': "#!/bin/sh\nprintf 'Content-Type: text/plain\\r\\n\\r\\n'\necho INCR count | nc db 6379 | tr -cd 0-9\n",
};
