// The volume server's answers to the worker: volumes' folders, and the content calls.
import { execFileSync } from 'node:child_process';
import { randomBytes, randomUUID } from 'node:crypto';
import { mkdirSync, readdirSync, readFileSync, statSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { PassThrough, Readable } from 'node:stream';
import { buffer } from 'node:stream/consumers';
import * as fc from 'fast-check';
import { afterAll, expect, test } from 'vitest';
import { volumesFinding } from '../../../cli/doctor/volumes.ts';
import { MIB } from '../../../domain/manifest.ts';
import { ClusterSecret } from '../../../domain/secrets.ts';
import { joinSharedFolder } from '../../../host/volumes/folder.ts';
import { openVolumes } from '../../../host/volumes/index.ts';
import { DirectoryStore } from '../../../store/directory-store.ts';
import { joinFleet } from '../../../store/fleet.ts';
import { hostileText, SEED } from '../../support/hostile.ts';
import { KINDS } from '../../support/nfs.ts';
import { times } from '../../support/size.ts';
import { crash, download, NAME, serverOptions, upload, VolumeServers } from '../../support/volume-servers.ts';

const servers = new VolumeServers();
const [a, b] = await servers.start(2);
afterAll(() => servers.stop());

const fails = (call, kind) => expect(call).rejects.toMatchObject({ kind });
const pathsOf = async (id, depth = 10) => (await b.files.list(id, '/', depth)).map(({ path }) => path);
const drafts = (id) => readdirSync(servers.pathOf(id, 'drafts'));

test('hosts that make one volume at once make one, which they list, limit and remove', async () => {
  expect(a.folderId).toBe(b.folderId);
  const ids = times(3, () => randomUUID()).sort();
  await Promise.all(ids.flatMap((id) => [a, b].map((host) => host.folders.create(id, MIB))));
  await upload(a, ids[0], '/kept', 'text');
  await b.folders.create(ids[0], MIB);
  await b.folders.setLimit(ids[0], 2 * MIB);
  const first = { id: ids[0], usedBytes: NAME + 4, limitBytes: 2 * MIB, createdAt: expect.any(Number) };
  expect(await b.folders.list({ limit: 2 })).toMatchObject([first, { id: ids[1], usedBytes: 0 }]);
  expect(await a.folders.list({ after: ids[1], limit: 2 })).toMatchObject([{ id: ids[2] }]);

  const guest = await servers.guest(a, ids[0]);
  const file = await guest.lookUp(guest.root, 'kept');
  for (const id of [...ids, ids[0]]) await b.folders.remove(id);
  await expect(guest.read(file)).rejects.toThrow('STALE');
  await fails(a.files.stat(ids[0], '/kept'), 'not-found');
  await fails(a.folders.setLimit(ids[0], MIB), 'not-found');
  expect(await a.folders.usage(ids[0])).toBeUndefined();
  expect(await a.folders.list({ limit: 9 })).toEqual([]);
  await expect.poll(() => readdirSync(servers.pathOf('trash'))).toEqual([]);
});

test('a file has the owner and mode that were asked for, or those that any user can use', async () => {
  const id = await servers.volume();
  const defaults = { uid: 1000, gid: 1000 };
  expect(await a.files.stat(id, '')).toMatchObject({ path: '/', type: 'directory', mode: 0o777, ...defaults });
  const written = await upload(a, id, 'x/../plain ü', 'abc');
  expect(written).toMatchObject({ name: 'plain ü', path: '/plain ü', type: 'file', size: 3, mode: 0o666, ...defaults });
  expect(Date.parse(written.mtime)).toBe(Math.floor(statSync(servers.pathOf(id, 'files/plain ü')).mtimeMs));
  const own = { uid: 7, gid: 8, mode: 0o640 };
  expect(await upload(a, id, '/a/b/own', '', { ...own, force: true })).toMatchObject({ ...own, size: 0 });
  expect(await b.files.stat(id, '/a/b/')).toMatchObject({ ...own, path: '/a/b', mode: 0o777 });
  expect(await b.files.change(id, '/a/b/own', { gid: 9, mode: 0o6755 })).toMatchObject({ uid: 7, gid: 9, mode: 0o755 });
  expect(await upload(a, id, '/setuid', '', { uid: 0, mode: 0o4755 })).toMatchObject({ mode: 0o755 });
  expect(await b.files.makeFolder(id, '/a/c', own)).toMatchObject({ ...own, type: 'directory' });
  expect(await b.files.makeFolder(id, '/a/c', { force: true, mode: 0o700 })).toMatchObject(own);
  expect(await pathsOf(id)).toEqual(['/a', '/a/b', '/a/b/own', '/a/c', '/plain ü', '/setuid']);
  expect(await pathsOf(id, 1)).toEqual(['/a', '/plain ü', '/setuid']);
  expect(statSync(servers.pathOf('')).mode & 0o777).toBe(0o700);
});

test('each refusal has the kind that its route needs, and changes nothing', async () => {
  const id = await servers.volume();
  await upload(a, id, '/folder/file', 'old', { force: true });
  const guest = await servers.guest(a, id);
  await guest.makeSpecial(guest.root, 'fifo', KINDS.fifo, 0o666);
  await guest.makeLink(guest.root, 'loop', 'loop');
  const { files } = a;
  for (const path of ['/none', '/folder/file/below']) {
    await fails(files.stat(id, path), 'not-found');
    await fails(files.change(id, path, { mode: 0 }), 'not-found');
    await fails(files.remove(id, path), 'not-found');
    await fails(files.list(id, path, 1), 'not-found');
    await fails(files.read(id, path), 'not-found');
  }
  await fails(upload(a, id, '/none/file', 'new'), 'not-found');
  await fails(files.makeFolder(id, '/none/folder', {}), 'not-found');
  await fails(upload(a, id, '/folder/file', 'new'), 'conflict');
  for (const path of ['/', '/folder']) await fails(files.makeFolder(id, path, {}), 'conflict');
  await fails(files.makeFolder(id, '/folder/file', { force: true }), 'conflict');
  for (const path of ['/', '/folder', '/folder/file/below', `/new/${'n'.repeat(256)}`, '/a\0b', '/loop/file']) {
    await fails(upload(a, id, path, 'new', { force: true }), 'invalid');
  }
  await fails(files.makeFolder(id, `/new/${'n'.repeat(256)}`, { force: true }), 'invalid');
  await fails(files.makeFolder(id, '/new', { uid: 2 ** 32 - 1 }), 'invalid');
  for (const path of ['/folder', '/fifo', '/loop']) await fails(files.read(id, path), 'invalid');
  await fails(files.list(id, '/folder/file', 1), 'invalid');
  await fails(files.list(id, '/', 11), 'invalid');
  await fails(files.remove(id, '/folder/..'), 'invalid');
  expect(await pathsOf(id)).toEqual(['/fifo', '/folder', '/folder/file', '/loop']);
  expect(await download(b, id, '/folder/file')).toBe('old');
});

test('a large file comes back whole, and of writers that race for a new name one wins', async () => {
  const id = await servers.volume();
  const parts = times(40, (at) => randomBytes(at * 9_973));
  await a.files.write(id, '/large', Readable.from(parts), {});
  expect((await buffer((await b.files.read(id, '/large')).content)).equals(Buffer.concat(parts))).toBe(true);
  await a.files.remove(id, '/large');

  const results = await Promise.allSettled(times(8, (at) => upload([a, b][at % 2], id, '/one', `${at}`)));
  expect(results.flatMap(({ reason }) => reason?.kind ?? [])).toEqual(times(7, () => 'conflict'));
  expect(await download(a, id, '/one')).toBe(`${results.findIndex(({ value }) => value)}`);
  await Promise.all(times(8, (at) => upload([a, b][at % 2], id, '/p/q/one', `${at}`, { force: true })));
  expect(await servers.used(id)).toBe(4 * NAME + 2);
});

test('an upload that breaks off, overflows or loses its server keeps the old file and leaves nothing', async () => {
  const id = await servers.volume(8 * MIB);
  await upload(a, id, '/file', 'old');
  async function interrupt(how) {
    const content = new PassThrough();
    const outcome = a.files.write(id, '/file', content, { force: true }).catch((error) => error);
    content.write(Buffer.alloc(MIB));
    await expect.poll(() => drafts(id).map((name) => statSync(servers.pathOf(id, 'drafts', name)).size)).toEqual([MIB]);
    expect(await pathsOf(id)).toEqual(['/file']);
    await how(content);
    const error = await outcome;
    await expect.poll(() => servers.used(id)).toBe(NAME + 3);
    expect([drafts(id), await download(b, id, '/file')]).toEqual([[], 'old']);
    return error;
  }
  expect(await interrupt((content) => content.destroy(new Error('cut')))).toMatchObject({ message: 'cut' });
  expect(await interrupt((content) => content.destroy())).toBeInstanceOf(Error);
  expect(await interrupt((content) => content.write(Buffer.alloc(16 * MIB)))).toMatchObject({
    kind: 'exhausted',
    message: `The volume is full: its limit is ${8 * MIB} bytes.`,
  });
  expect(await interrupt(() => crash(a))).toMatchObject({ kind: 'unavailable' });
});

test('a download that loses its server fails, and does not end short', async () => {
  const id = await servers.volume();
  await upload(a, id, '/file', Buffer.alloc(8 * MIB));
  const { content } = await a.files.read(id, '/file');
  await crash(a);
  await fails(buffer(content), 'unavailable');
});

test('a download that nobody reads does not keep a removed file for ever', { tags: ['full'] }, async () => {
  const id = await servers.volume();
  await upload(a, id, '/stalled', Buffer.alloc(8 * MIB));
  const { content } = await a.files.read(id, '/stalled');
  await a.files.remove(id, '/stalled');
  const isOpen = () => execFileSync('ls', ['-l', `/proc/${a.exports.pid}/fd`]).includes('(deleted)');
  expect(isOpen()).toBe(true);
  await expect.poll(isOpen, { timeout: 60_000, interval: 500 }).toBe(false);
  await fails(buffer(content), 'unavailable');
});

test('links and ".." resolve inside the volume, also while a guest swaps them', async () => {
  const [id, other] = [await servers.volume(), await servers.volume()];
  await upload(a, other, '/secret', 'theirs');
  await upload(a, id, '/secret', 'ours');
  const guest = await servers.guest(b, id);
  const targets = [`../../${other}/files`, `/${other}/files`, servers.pathOf(other, 'files'), '/proc/self/cwd'];
  for (const [at, target] of targets.entries()) {
    await guest.makeLink(guest.root, `${at}`, target);
    expect(await a.files.stat(id, `/${at}`)).toMatchObject({ type: 'symlink', target });
    await fails(a.files.read(id, `/${at}/secret`), 'not-found');
    await fails(a.files.change(id, `/${at}`, { mode: 0 }), 'not-found');
    await fails(upload(a, id, `/${at}/secret`, 'changed', { force: true }), 'not-found');
    await fails(a.files.remove(id, `/${at}/secret`), 'not-found');
  }
  await guest.makeLink(guest.root, 'up', '../../..');
  expect(await download(a, id, '/up/up/secret')).toBe('ours');
  await fails(a.files.read(id, '/up/volume.json'), 'not-found');
  await fails(a.files.read(id, '../volume.json'), 'not-found');

  await guest.makeFolder(guest.root, 'real');
  const swap = (from, to) => guest.rename(guest.root, from, guest.root, to);
  const swapping = async () => {
    for (let round = 0; round < 30; round++) {
      for (const name of ['real', '0']) await swap(name, 'door').then(() => swap('door', name));
    }
  };
  const knock = () => upload(a, id, '/door/secret', 'changed').catch(({ kind }) => kind);
  const knocking = async () => {
    for (let round = 0; round < 100; round++) await knock();
  };
  await Promise.all([swapping(), knocking()]);
  await a.files.remove(id, '/0');
  expect([await pathsOf(other), await download(a, other, '/secret')]).toEqual([['/secret'], 'theirs']);
});

test('a tree that is deeper than any path is removed, and gives its room back', async () => {
  const id = await servers.volume();
  const guest = await servers.guest(a, id);
  let folder = await guest.makeFolder(guest.root, 'deep');
  for (let level = 0; level < 40; level++) {
    await guest.put(folder, 'file', 'text');
    folder = await guest.makeFolder(folder, 'n'.repeat(255));
  }
  await b.files.remove(id, '/deep');
  expect([await pathsOf(id), await servers.used(id)]).toEqual([[], 0]);
});

test('any path gets an answer or a clear refusal', async () => {
  const id = await servers.volume();
  const path = fc.array(hostileText, { maxLength: 4 }).map((names) => names.join('/'));
  const calls = fc.constantFrom(
    (at) => a.files.stat(id, at),
    (at) => a.files.list(id, at, 3),
    (at) => a.files.remove(id, at),
    (at) => a.files.makeFolder(id, at, { force: true }),
    async (at) => expect(await download(b, id, (await upload(a, id, at, 'x', { force: true })).path)).toBe('x'),
  );
  const check = (call, at) =>
    call(at).catch(({ kind }) => expect(['invalid', 'not-found', 'conflict']).toContain(kind));
  const property = fc.asyncProperty(calls, path, async (...args) => void (await check(...args)));
  await fc.assert(property, { seed: SEED, numRuns: 200 });
  expect(readdirSync(servers.pathOf(id)).sort()).toEqual(readdirSync(servers.pathOf(await servers.volume())).sort());
});

test('the program sees only the volumes, and keeps few of the powers of root', () => {
  const proc = `/proc/${a.exports.pid}`;
  expect(statSync(`${proc}/root/`).ino).toBe(statSync(servers.pathOf('')).ino);
  expect(readFileSync(`${proc}/status`, 'utf8')).toMatch(/CapPrm:\t0+df\n.*NoNewPrivs:\t1\nSeccomp:\t2/s);
});

test("a fleet refuses a host whose folder is not the others', and writes nothing there", async () => {
  const [store, unmounted] = [new DirectoryStore(join(servers.scratch, 'store')), join(servers.scratch, 'unmounted')];
  mkdirSync(unmounted);
  await joinFleet(store, new ClusterSecret('s'.repeat(32)));
  await Promise.all(times(2, () => joinSharedFolder(store, servers.folder)));
  await expect(joinSharedFolder(store, unmounted)).rejects.toThrow(/unmounted is not the folder in which this fleet/);
  const doctor = (volumesDir) => volumesFinding({ home: servers.scratch, volumesDir }, true);
  await expect(doctor(unmounted)).rejects.toThrow(/unmounted is not the folder/);
  expect(await doctor(undefined)).toMatchObject({
    status: 'warning',
    text: expect.stringMatching(/^Other hosts serve/),
  });
  expect((await doctor(servers.folder)).text).toContain(servers.folder);
  expect(readdirSync(unmounted)).toEqual([]);
  writeFileSync(join(unmounted, 'folder.json'), JSON.stringify({ format: 1, id: randomUUID() }));
  await expect(joinSharedFolder(store, unmounted)).rejects.toThrow(/is not the folder/);
});

test('a file system without handles stops a start only if the operator chose it', async ({ onTestFinished }) => {
  const home = join(servers.scratch, 'home');
  mkdirSync(home);
  execFileSync('mount', ['-t', 'ramfs', 'aenv-test', home]);
  onTestFinished(() => void execFileSync('umount', ['--lazy', home]));
  const open = async (name) => openVolumes({ home, volumesDir: join(home, name) }, await serverOptions(home));
  await expect(open('chosen')).rejects.toThrow(/^AENV_VOLUMES_DIR: .* cannot open files by handle/);
  expect(await open('volumes')).toBeUndefined();
});
