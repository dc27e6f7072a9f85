// What guests on two hosts see of one volume.
import { execFileSync } from 'node:child_process';
import { randomBytes } from 'node:crypto';
import { once } from 'node:events';
import { cpSync, mkdirSync, readdirSync, readFileSync, renameSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { execa } from 'execa';
import { afterAll, expect, test } from 'vitest';
import { MIB } from '../../../domain/manifest.ts';
import { KINDS } from '../../support/nfs.ts';
import { times } from '../../support/size.ts';
import { nfsTools } from '../../support/toolchain.ts';
import { crash, download, reach, upload, VolumeServers } from '../../support/volume-servers.ts';

const servers = new VolumeServers();
const [a, b] = await servers.start(2);
afterAll(() => servers.stop());

async function twoGuests() {
  const id = await servers.volume();
  const [one, two] = [await servers.guest(a, id), await servers.guest(b, id)];
  return { id, one, two, root: one.root };
}

test('libnfs copies a file in through one host, and lists and reads it through the other', async () => {
  await nfsTools();
  const id = await servers.volume();
  for (const host of [a, b]) await host.exports.grant('127.0.0.1', [{ volumeId: id }]);
  const url = ({ exports: { port } }, path) => `nfs://127.0.0.1/${id}${path}?nfsport=${port}&mountport=${port}`;
  const run = (...line) => execa(line[0], line.slice(1), { timeout: 60_000 });
  const [source, copy, data] = [
    join(servers.scratch, 'source'),
    join(servers.scratch, 'copy'),
    randomBytes(3 * MIB + 1),
  ];
  writeFileSync(source, data);
  await run('nfs-cp', source, url(a, '/large'));
  await upload(a, id, '/folder/small', 'text', { force: true });
  const { stdout } = await run('nfs-ls', '-R', url(b, ''));
  expect(stdout).toMatch(new RegExp(`${data.length} large$`, 'm'));
  expect(stdout).toMatch(/^-rw-rw-rw- +1 +1000 +1000 +4 folder\/small$/m);
  await run('nfs-cp', url(b, '/large'), copy);
  expect(readFileSync(copy).equals(data)).toBe(true);
});

test('a handle works on another host, after renames and after a crash, until its file is gone', async () => {
  const { id, one, two, root } = await twoGuests();
  expect(two.root).toEqual(root);
  const folder = await one.makeFolder(root, 'folder');
  const file = await one.put(folder, 'file', 'first');
  await two.rename(folder, 'file', folder, 'renamed');
  await two.rename(root, 'folder', await two.makeFolder(root, 'above'), 'moved');
  await two.write(file, 'second');
  expect(await one.text(file)).toBe('second');

  const [port, verifier] = [a.exports.port, await one.write(file, 'third!')];
  expect(await one.commit(file)).toBe(verifier);
  await crash(a);
  expect(a.exports.port).toBe(port);
  const again = await reach(a, one.address);
  expect(await again.text(file)).toBe('third!');
  expect(await again.commit(file)).not.toBe(verifier);
  expect(await download(b, id, '/above/moved/renamed')).toBe('third!');

  expect(await again.link(file, root, 'second name')).toMatchObject({ links: 2 });
  await two.remove(folder, 'renamed');
  expect(await again.text(file)).toBe('third!');
  await two.remove(root, 'second name');
  // One of these takes the inode's number.
  for (let count = 0; count < 5; count++) await two.put(folder, `${count}`, 'another');
  await expect(again.read(file)).rejects.toThrow('STALE');
  await expect(again.write(file, 'lost')).rejects.toThrow('STALE');
});

test("a file system's handles may be too long for NFS", async ({ onTestFinished }) => {
  const others = new VolumeServers();
  const [lowerdir, upperdir, workdir, merged] = times(4, (at) => join(others.scratch, `layer-${at}`));
  for (const path of [lowerdir, upperdir, workdir, merged]) mkdirSync(path);
  const options = `lowerdir=${lowerdir},upperdir=${upperdir},workdir=${workdir},index=on,nfs_export=on`;
  execFileSync('mount', ['-t', 'overlay', '-o', options, 'aenv-test', merged]);
  onTestFinished(() => (execFileSync('umount', ['--lazy', merged]), others.stop()));
  const hosts = await others.start(2, merged);
  const id = await others.volume();
  const [one, two] = [await others.guest(hosts[0], id), await others.guest(hosts[1], id)];
  const file = await one.put(one.root, 'file', 'text');
  await one.rename(one.root, 'file', one.root, 'renamed');
  expect(await two.text(file)).toBe('text');
  expect(readdirSync(others.pathOf(id, 'handles'))).toHaveLength(1);
  await two.remove(two.root, 'renamed');
  await expect(one.read(file)).rejects.toThrow('STALE');
  expect(readdirSync(others.pathOf(id, 'handles'))).toEqual([]);
});

test("a removed file's handle is stale also while its inode goes to a new file", async ({ onTestFinished }) => {
  const { id, one, root } = await twoGuests();
  const file = await one.create(root, 'file');
  await one.remove(root, 'file');
  const churn = `console.log(); for (let left = 1e6; left--; fs.unlinkSync('new')) fs.writeFileSync('new', '');`;
  const maker = execa(process.execPath, ['-e', churn], { cwd: servers.pathOf(id, 'files'), reject: false });
  onTestFinished(() => (maker.kill(), maker));
  await once(maker.stdout, 'data');
  const answers = new Set();
  for (let call = 0; call < 5000; call++) answers.add(await one.stat(file).catch(({ message }) => message));
  expect([...answers]).toEqual(['STALE']);
});

test('in a copy of a volume the root is the same, and other handles of the original are stale', async () => {
  const { id, one, root } = await twoGuests();
  const file = await one.put(root, 'file', 'text');
  const { inode } = await one.stat(root);
  renameSync(servers.pathOf(id), join(servers.scratch, 'original'));
  cpSync(join(servers.scratch, 'original'), servers.pathOf(id), { recursive: true });
  await crash(a);
  const after = await servers.guest(a, id);
  await expect(after.read(file)).rejects.toThrow('STALE');
  expect(await after.text(await after.lookUp(root, 'file'))).toBe('text');
  expect(await after.stat(root)).toMatchObject({ inode });
});

test('reads and writes of a MiB run side by side, and a read says where the file ends', async () => {
  const { one, two, root } = await twoGuests();
  const [file, parts] = [await one.create(root, 'file'), times(20, () => randomBytes(MIB))];
  await Promise.all(parts.map((part, at) => one.write(file, part, at * MIB)));
  const read = await Promise.all(parts.map((_, at) => two.read(file, at * MIB, 2 ** 32 - 1)));
  expect(read.map(({ data, isEnd }, at) => [data.equals(parts[at]), isEnd])).toEqual(
    times(20, (at) => [true, at === 19]),
  );
  expect(await two.read(file, 20 * MIB - 3)).toEqual({ data: parts[19].subarray(-3), isEnd: true });
  expect(await two.read(file, 2n ** 64n - 1n)).toEqual({ data: Buffer.alloc(0), isEnd: true });
  await expect(two.write(file, 'xy', 2n ** 64n - 1n)).rejects.toThrow('FBIG');
});

test.each([true, false])('a listing goes on from host to host while its files are removed (plus: %s)', async (plus) => {
  const { id, one, two, root } = await twoGuests();
  const names = times(300, (at) => `file-${at}`);
  for (const name of names) writeFileSync(servers.pathOf(id, 'files', name), name);
  const seen = [];
  for (let page = { isEnd: false }, turn = 0; !page.isEnd; turn++) {
    page = await [one, two][turn % 2].list(root, { cookie: seen.at(-1)?.cookie, bytes: 2048, plus });
    seen.push(...page.entries);
    const { name, handle } = page.entries.at(-1);
    if (handle) expect(await one.text(handle)).toBe(name);
    if (names.includes(name)) await one.remove(root, name);
  }
  expect(seen.map(({ name }) => name).sort()).toEqual(['.', '..', ...names].sort());
  expect(seen.find(({ name }) => name === '..').handle).toBeUndefined();
  await expect(one.list(root, { bytes: 100, plus })).rejects.toThrow('TOOSMALL');
});

test("what a user makes is the user's, and other users' folders and modes are not", async () => {
  const { one: admin, two: user, root } = await twoGuests();
  user.user = { uid: 1001, gid: 1002, groups: [50] };
  const own = await user.create(root, 'own', { mode: 0o444 });
  await user.write(own, 'through the open file');
  expect(await user.set(own, { gid: 50, mtime: 1234 })).toMatchObject({ uid: 1001, gid: 50, mode: 0o444, mtime: 1234 });
  await expect(user.set(own, { uid: 0 })).rejects.toThrow('PERM');
  expect(await user.stat(await user.makeLink(root, 'link', 'own'))).toMatchObject({ uid: 1001, gid: 1002 });
  expect(await admin.target(await admin.lookUp(root, 'link'))).toBe('own');

  const closed = await admin.makeFolder(root, 'closed');
  const file = await admin.put(closed, 'file', 'text');
  expect([await user.access(closed), await user.access(file), await admin.access(file)]).toEqual([3, 1, 13]);
  await expect(user.create(closed, 'new')).rejects.toThrow('ACCES');
  await expect(user.link(own, closed, 'new')).rejects.toThrow('ACCES');
  await expect(user.remove(closed, 'file')).rejects.toThrow('ACCES');
  await expect(user.rename(closed, 'file', root, 'file')).rejects.toThrow('ACCES');
  await expect(user.createOrOpen(closed, 'file', { size: 0 })).rejects.toThrow('ACCES');
  await expect(user.set(file, { mode: 0o777 })).rejects.toThrow('PERM');
  await expect(user.set(file, { mtime: 1 })).rejects.toThrow('PERM');

  await admin.set(closed, { gid: 50, mode: 0o2775 });
  expect(await user.stat(await user.makeFolder(closed, 'shared'))).toMatchObject({ gid: 50, mode: 0o2755 });
});

test('an exclusive create has one winner, who may repeat it on any host', async () => {
  const { one, two, root } = await twoGuests();
  const file = await one.createOnce(root, 'lock', 0xfedc_ba98_7654_3210n);
  expect(await two.createOnce(root, 'lock', 0xfedc_ba98_7654_3210n)).toEqual(file);
  await expect(two.createOnce(root, 'lock', 2n)).rejects.toThrow('EXIST');
  await expect(two.create(root, 'lock')).rejects.toThrow('EXIST');
  await one.write(file, 'text');
  expect(await two.createOrOpen(root, 'lock', { size: 2, mode: 0o777 })).toEqual(file);
  expect(await one.stat(file)).toMatchObject({ kind: KINDS.file, size: 2, mode: 0o600 });
});

test('a call that is sent again after a lost connection gets its first answer, and does nothing', async () => {
  const { one, two, root } = await twoGuests();
  await one.create(root, 'file');
  const { xid } = one;
  await one.remove(root, 'file');
  one.close();
  const file = await two.put(root, 'file', 'newer');
  const again = Object.assign(await reach(a, one.address), { xid });
  await again.remove(root, 'file');
  expect(await again.text(file)).toBe('newer');
});

test("a held guest's call is run only after the release, and other guests go on", async () => {
  const { id, one, root } = await twoGuests();
  const other = await servers.guest(a, id);
  const held = new AbortController();
  await a.hold(one.address, held.signal);
  const making = one.makeFolder(root, 'late');
  await other.makeFolder(root, 'early');
  expect(readdirSync(servers.pathOf(id, 'files'))).toEqual(['early']);
  held.abort();
  await making;
  expect(readdirSync(servers.pathOf(id, 'files'))).toEqual(['early', 'late']);
});
