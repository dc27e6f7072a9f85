import { randomBytes, randomUUID } from 'node:crypto';
import { join } from 'node:path';
import { execa } from 'execa';
import { pino } from 'pino';
import { afterAll, beforeAll, expect, onTestFinished, test } from 'vitest';
import { parseImageReference } from '../../../domain/images/reference.ts';
import { DEFAULT_TEAM } from '../../../domain/teams.ts';
import {
  ArchiveSource,
  EMPTY_STACK,
  RegistryClient,
  resizeDisk,
  type ImageSource,
} from '../../../host/images/index.ts';
import { serveChunks } from '../../../host/layers/chunks.ts';
import { overlaybdLayers, startImageDisks, type DiskView, type ImageDisks } from '../../support/image-disks.ts';
import { NO_LOGINS } from '../../support/image-server.ts';
import { busyboxLayer, debianLayer } from '../../support/image-systems.ts';
import { dockerArchive, file, image, index, layer, whiteout } from '../../support/images.ts';
import { REGISTRY_LOGIN, startRegistry, type TestRegistry } from '../../support/registry.ts';

let disks: ImageDisks;
let registry: TestRegistry;
let client: RegistryClient;
beforeAll(async () => {
  [disks, registry] = await Promise.all([startImageDisks(), startRegistry()]);
  client = new RegistryClient({ env: NO_LOGINS, mirror: registry.host });
});
afterAll(() => Promise.all([client.close(), disks.stop(), registry.stop()]));

const sourceOf = (name: string): ImageSource => client.for(DEFAULT_TEAM).source(parseImageReference(name));
const layers = [layer([file('a', 'one'), file('b')]), layer([whiteout('b')], 'zstd'), layer([file('c')], 'none')];

async function pull(source: ImageSource): Promise<DiskView> {
  let parent = EMPTY_STACK;
  for (const layer of (await source.resolve()).layers) {
    parent = await disks.convert([[]], { parent, layer, blob: source.streamBlob(layer) });
  }
  return disks.check(parent);
}

test.each([
  ['OCI', false],
  ['Docker', true],
])('an image in %s form is pulled through its index, by tag and by digest', async (form, docker) => {
  const wanted = image(layers, { WorkingDir: '/w' }, { docker });
  const all = index([image([layer([file('arm')])], {}, { docker, platform: 'linux/arm64' }), wanted], { docker });
  const name = await registry.push(`team/app:${form}`, all);
  for (const reference of [name, `${name}@${all.digest}`, `${registry.host}/team/app@${wanted.digest}`]) {
    expect(await sourceOf(reference).resolve()).toMatchObject({ digest: wanted.digest, config: { workdir: '/w' } });
  }
  expect(await (await pull(sourceOf(name))).paths()).toEqual(['/a', '/c']);
});

test('a Docker Hub name is pulled from the mirror', async () => {
  await registry.push('library/ubuntu:22.04', image(layers));
  expect((await sourceOf('ubuntu:22.04').resolve()).name).toBe('docker.io/library/ubuntu:22.04');
  await expect(sourceOf('ubuntu:99').resolve()).rejects.toMatchObject({ kind: 'not-found' });
});

test.each(['basic', 'bearer'] as const)('a registry with %s authentication needs the right login', async (auth) => {
  const guarded = await startRegistry({ auth });
  onTestFinished(() => guarded.stop());
  const reference = parseImageReference(await guarded.push('private', image(layers)));
  expect(await (await pull(client.for(DEFAULT_TEAM).source(reference, REGISTRY_LOGIN))).read('/a')).toBe('one');
  await expect(client.for(DEFAULT_TEAM).source(reference).resolve()).rejects.toThrow('give credentials');
  const wrong = { ...REGISTRY_LOGIN, password: 'wrong' };
  await expect(client.for(DEFAULT_TEAM).source(reference, wrong).resolve()).rejects.toThrow('refused the credentials');
});

test('an archive gives the same disk', async () => {
  const bytes = dockerArchive({ 'app:1': image(layers) }, 'old');
  const source = new ArchiveSource({ readRange: async (offset, length) => bytes.subarray(offset, offset + length) });
  expect(await (await pull(source)).paths()).toEqual(['/a', '/c']);
});

test('an image in overlaybd form is resized and read without being downloaded', async () => {
  const stored = await overlaybdLayers([layer([file('large', randomBytes(64 << 20))], 'none'), [file('a', 'one')]]);
  const source = sourceOf(await registry.push('lazy', image(stored)));
  const remote = new Map<string, (typeof stored)[number] | { digest: string; size: number }>();
  for (const layer of (await source.resolve()).layers) {
    expect(layer.format).toBe('overlaybd');
    remote.set(randomUUID(), layer);
  }
  const chunks = await serveChunks({
    directory: disks.daemonDirectory,
    read: (id, offset, length, signal) => source.readRange(remote.get(id)!, offset, length, signal),
    logger: pino({ level: 'silent' }),
  });
  onTestFinished(() => chunks.close());

  registry.downloads.length = 0;
  const stack = { layers: [...remote].map(([id, { size }]) => ({ id, bytes: size })), bytes: 64 * 2 ** 30 };
  const disk = await disks.check(await resizeDisk({ ...disks, stack, diskMiB: 1024, layerId: randomUUID() }));
  expect(await disk.read('/a')).toBe('one');
  expect(registry.downloads.every(({ isRange }) => isRange)).toBe(true);
  expect(registry.downloaded().bytes).toBeLessThan(8 << 20);
});

test.each([
  ['busybox', busyboxLayer, 'sh'],
  ['debian', debianLayer, 'bash'],
])('the programs of the %s image still run after a pull', async (name, systemLayer, shell) => {
  const disk = await pull(sourceOf(await registry.push(name, image([await systemLayer()]))));
  const root = join(disks.folder, name);
  await execa('mkdir', [root]);
  await disk.debugfs(`rdump / ${root}`);
  const script = 'PATH=/bin; id -un; stat -c %a /root';
  expect((await execa('chroot', [root, `/bin/${shell}`, '-c', script])).stdout).toBe('root\n700');
});
