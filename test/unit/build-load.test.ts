import { buffer } from 'node:stream/consumers';
import { expect, test } from 'vitest';
import { StageStep } from '../../domain/builds/docker.ts';
import { cachedPart } from '../../host/builds/disks.ts';
import { archiveOf } from '../../host/builds/load.ts';
import { verified } from '../../host/images/source.ts';
import { file, layer } from '../support/images.ts';

const pinned = (digit, more) => ({ image: `app@sha256:${digit.repeat(64)}`, tag: `app:${digit}`, ...more });
const step = (image) => ({ type: 'LOAD', label: '', argv: ['docker', 'load'], images: [image] });
const shared = layer([file('a', 'in both images')], 'none');

/** Every image in it has that one layer, for which it serves `bytes`. */
function archiveFrom({ bytes = shared.bytes, format = 'tar' }) {
  const source = {
    resolveWithConfig: async () => ({ image: { layers: [{ ...shared, format }] }, configBytes: Buffer.from('{}') }),
    streamBlob: (blob) => verified([bytes], blob),
  };
  const context = { log: { write: () => undefined }, signal: new AbortController().signal };
  return buffer(archiveOf({ source: () => source }, [pinned('1'), pinned('2')], context));
}

test('a step that loads images is cached by their digests, whatever the login', () => {
  const login = { username: 'me', password: 'for 12 hours' };
  expect(cachedPart(step(pinned('1', { login })))).toEqual(cachedPart(step(pinned('1'))));
  expect(cachedPart(step(pinned('2', { tag: 'app:1' })))).not.toEqual(cachedPart(step(pinned('1'))));
  expect(() => StageStep.parse(step({ image: 'app:1', tag: 'app:1' }))).toThrow('must have a digest');
});

test('the archive holds a shared layer once', async () => {
  const archive = (await archiveFrom({})).toString();
  expect(archive.match(/in both images|"RepoTags":\[.*?\]/g)).toEqual([
    'in both images',
    '"RepoTags":["app:1"]',
    '"RepoTags":["app:2"]',
  ]);
});

test('the archive fails for a damaged layer, and for one in overlaybd form', async () => {
  await expect(archiveFrom({ bytes: Buffer.alloc(shared.size) })).rejects.toThrow('does not match its digest');
  await expect(archiveFrom({ format: 'overlaybd' })).rejects.toThrow('app:1 is in overlaybd form');
});
