import { randomBytes } from 'node:crypto';
import { buffer } from 'node:stream/consumers';
import { gzipSync } from 'node:zlib';
import { execa } from 'execa';
import { describe, expect, test } from 'vitest';
import { ArchiveSource } from '../../host/images/index.ts';
import { dockerArchive, file, image, index, jsonBlob, layer, ociArchive, tar } from '../support/images.ts';
import { folderWith } from '../support/setup.ts';

const sourceOf = (bytes) =>
  new ArchiveSource({ readRange: async (offset, length) => bytes.subarray(offset, offset + length) });
const resolve = (root) => sourceOf(ociArchive({ 'app:1': root })).resolve();

const large = layer([file('large', randomBytes(5 << 20))], 'none');
const small = layer([file('a', 'one')], 'none');
const layers = [small, large, layer([file('b')]), layer([file('c')], 'zstd'), small];
const app = image(layers, { WorkingDir: '/w' });

async function expectApp(source) {
  const resolved = await source.resolve();
  expect(resolved).toMatchObject({ name: 'app:1', config: { workdir: '/w' } });
  expect(resolved.layers.map(({ diffId }) => diffId)).toEqual(layers.map(({ diffId }) => diffId));
  for (const [at, blob] of resolved.layers.entries()) {
    expect((await buffer(source.streamBlob(blob))).equals(layers[at].bytes)).toBe(true);
  }
  expect(await source.readRange(large, large.size - 2000, 5000)).toEqual(large.bytes.subarray(-2000));
}

describe.each([
  ['an OCI layout', ociArchive],
  ['what Docker 25 saves', (images) => dockerArchive(images, 'new')],
  ['what older Dockers save', (images) => dockerArchive(images, 'old')],
])('%s', (_, archiveOf) => {
  test('gives its image, plain or gzipped', async () => {
    const bytes = archiveOf({ 'app:1': app });
    await expectApp(sourceOf(bytes));
    await expectApp(sourceOf(gzipSync(bytes, { level: 0 })));
  });

  test('with several images is refused', async () => {
    const bytes = archiveOf({ 'app:1': image([small]), 'docker.io/library/other:latest': image([], { User: 'u' }) });
    await expect(sourceOf(bytes).resolve()).rejects.toThrow(/several images; save only one of "app:1, .*other/);
  });

  test('with a changed layer fails its digest', async () => {
    const bytes = archiveOf({ 'app:1': image([small]) });
    bytes[bytes.indexOf(small.bytes) + 512] ^= 1;
    const source = sourceOf(bytes);
    const [blob] = (await source.resolve()).layers;
    await expect(buffer(source.streamBlob(blob))).rejects.toThrow('does not match its digest');
  });

  test('is resolved without reading its layers', async () => {
    const bytes = archiveOf({ 'app:1': image([large]) });
    let read = 0;
    const readRange = async (offset, length) => bytes.subarray(offset, offset + ((read += length), length));
    await new ArchiveSource({ readRange }).resolve();
    expect(read).toBeLessThan(16 << 10);
  });
});

test.each(['gnu', 'posix'])('a layout that tar packed in the %s format gives its image', async (format) => {
  const cwd = await folderWith();
  await execa('tar', ['--extract'], { cwd, input: ociArchive({ 'app:1': app }) });
  // The dots make each name too long for a plain header.
  const flags = ['--create', `--format=${format}`, './'.repeat(60)];
  await expectApp(sourceOf(Buffer.from((await execa('tar', flags, { cwd, encoding: 'buffer' })).stdout)));
});

test.each([
  ['text', Buffer.alloc(2000, 'text'), 'not a tar file'],
  ['cut-off gzip', gzipSync(ociArchive({ 'app:1': image([small]) })).subarray(0, 200), 'cut short'],
  ['a cut-off archive', dockerArchive({ 'app:1': app }).subarray(0, 1 << 20), 'cut short'],
  ['a file system', tar([file('bin/sh')]), 'not "docker export"'],
  ['a list without its files', tar([file('manifest.json', '[{"Config":"c.json"}]')]), 'lacks "c.json"'],
])('%s is refused', async (_, bytes, reason) => {
  const refusal = { kind: 'invalid', message: expect.stringContaining(reason) };
  await expect(sourceOf(bytes).resolve()).rejects.toMatchObject(refusal);
});

describe('an image', () => {
  const on = (platform) => image([], { User: platform }, { platform });
  const annotated = (notes) => ({
    ...small,
    annotations: Object.fromEntries(notes.map(([key, value]) => [`containerd.io/snapshot/overlaybd/${key}`, value])),
  });
  const overlaybd = [
    ['blob-digest', small.digest],
    ['blob-size', `${small.size}`],
  ];
  const changed = (change) => {
    const it = image([small]);
    return { ...it, ...jsonBlob({ ...JSON.parse(it.bytes), ...change }, it.mediaType) };
  };

  test('is the oldest linux/amd64 variant of an index, however nested', async () => {
    const others = ['unknown/unknown', 'windows/amd64', 'linux/arm64', 'linux/amd64/v3'].map(on);
    expect((await resolve(index([index([...others, on('linux/amd64/v2')])]))).config.user).toBe('linux/amd64/v2');
  });

  test('keeps its settings, and the last value of a variable', async () => {
    const settings = { Env: ['A=1', 'B=x=y', 'C=', 'A=2', 'BARE'], User: '1:2', Entrypoint: ['e'], Cmd: null };
    expect((await resolve(image([], settings))).config).toEqual({
      env: { A: '2', B: 'x=y', C: '' },
      workdir: '',
      user: '1:2',
      entrypoint: ['e'],
      cmd: [],
    });
  });

  test('may have ordinary layers above overlaybd ones, and its prefetch trace is left out', async () => {
    const { layers } = await resolve(image([annotated(overlaybd), small, annotated([['acceleration-layer', 'yes']])]));
    expect(layers.map(({ format }) => format)).toEqual(['overlaybd', 'tar']);
  });

  test.each([
    ['for another platform', on('linux/arm64'), 'only for "linux/arm64"'],
    ['with only other platforms', index([on('linux/arm64'), on('linux/s390x')]), '"linux/arm64, linux/s390x"'],
    ['in schema 1', changed({ schemaVersion: 1 }), 'schema 1'],
    ['without a config', changed({ config: undefined }), 'malformed at "config"'],
    ['whose config lists other layers', changed({ layers: [] }), 'list different layers'],
    ['with too many layers', image(Array(129).fill(small)), 'limit of 128 layers'],
    ['with huge variables', image([], { Env: [`A=${'x'.repeat(300_000)}`] }), 'pass 256 KiB'],
    ['with an encrypted layer', image([{ ...small, mediaType: `${small.mediaType}+encrypted` }]), 'layer of type'],
    ['with overlaybd above tar', image([small, annotated(overlaybd)]), 'above an ordinary one'],
    ['in TurboOCI form', image([annotated([...overlaybd, ['turbo-oci/target-digest', 'x']])]), 'TurboOCI'],
    ['on EROFS', image([annotated([...overlaybd, ['blob-fs-type', 'erofs']])]), 'convert it with ext4'],
  ])('%s is refused', async (_, root, reason) => {
    await expect(resolve(root)).rejects.toThrow(reason);
  });
});
