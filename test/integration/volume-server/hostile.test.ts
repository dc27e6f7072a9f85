// A guest's kernel may send anything.
import { execFileSync } from 'node:child_process';
import { readdirSync, readFileSync } from 'node:fs';
import * as fc from 'fast-check';
import { afterAll, expect, test } from 'vitest';
import { MIB } from '../../../domain/manifest.ts';
import { hostileText, SEED } from '../../support/hostile.ts';
import { KINDS, MOUNT, NFS, settable, xdr } from '../../support/nfs.ts';
import { times } from '../../support/size.ts';
import { reach, upload, VolumeServers } from '../../support/volume-servers.ts';

const servers = new VolumeServers();
const [host] = await servers.start(1);
afterAll(() => servers.stop());

const find = (id, ...tests) => execFileSync('find', [servers.pathOf(id, 'files'), ...tests], { encoding: 'utf8' });
const dangers = (id) => find(id, ...'( -type b -o -type c -o -perm /6000 ! -type d ) -print'.split(' '));
const fingerprint = (id) => find(id, '-printf', '%p %m %U %s %C@\n');

async function neighbours() {
  const [id, other] = [await servers.volume(8 * MIB), await servers.volume()];
  const [guest, owner] = [await servers.guest(host, id), await servers.guest(host, other)];
  return { id, other, guest, owner, secret: await owner.put(owner.root, 'secret', 'theirs') };
}

test('an address with no grant gets no answer, and one that loses its grant loses its connections', async () => {
  const { id, guest } = await neighbours();
  await expect((await reach(host, '127.2.0.1')).mount(`/${id}`)).rejects.toThrow('closed');
  await host.exports.grant(guest.address, []);
  await expect(guest.stat(guest.root)).rejects.toThrow('STALE');
  await host.exports.revoke(guest.address);
  await guest.closed;
  await expect((await reach(host, guest.address)).stat(guest.root)).rejects.toThrow('closed');
});

test('no handle, name or link reaches another volume', async () => {
  const { id, other, guest, owner, secret } = await neighbours();
  for (const path of [`/${other}`, '/', '/trash', `/${id}/..`, `/${id}/../${other}`]) {
    await expect(guest.mount(path)).rejects.toThrow('NOENT');
  }
  const own = await guest.put(guest.root, 'own', 'ours');
  const spliced = [16, 32].map((at) => Buffer.concat([own.subarray(0, at), secret.subarray(at)]));
  const flipped = times(own.length, (at) => own.with(at, own[at] ^ 1));
  const cut = times(own.length, (length) => own.subarray(0, length)).filter((part) => !part.equals(guest.root));
  for (const handle of [owner.root, secret, ...spliced, ...flipped, ...cut])
    await expect(guest.read(handle)).rejects.toThrow('STALE');

  for (const name of ['..', '.', '', '../volume.json', '/', 'own\0']) {
    await expect(guest.lookUp(guest.root, name)).rejects.toThrow('ACCES');
    await expect(guest.rename(guest.root, 'own', guest.root, name)).rejects.toThrow('ACCES');
  }
  const before = fingerprint(other);
  const toFolder = await guest.makeLink(guest.root, 'folder', `/${other}/files`);
  const toFile = await guest.makeLink(guest.root, 'file', `../../${other}/files/secret`);
  await expect(guest.lookUp(toFolder, 'secret')).rejects.toThrow('NOTDIR');
  await expect(guest.list(toFolder)).rejects.toThrow('NOTDIR');
  await expect(guest.create(toFolder, 'new')).rejects.toThrow('NOTDIR');
  await expect(guest.read(toFile)).rejects.toThrow('INVAL');
  await expect(guest.write(toFile, 'changed')).rejects.toThrow('INVAL');
  await expect(guest.createOrOpen(guest.root, 'file', { size: 0 })).rejects.toThrow('EXIST');
  expect(await guest.set(toFile, { mode: 0, uid: 5, mtime: 5 })).toMatchObject({ kind: KINDS.link, uid: 5, mtime: 5 });
  await guest.link(toFile, guest.root, 'again');

  // Even with both granted, since the handles of what moved would go on working.
  await host.exports.grant(guest.address, [{ volumeId: id }, { volumeId: other }]);
  await expect(guest.link(secret, guest.root, 'stolen')).rejects.toThrow('XDEV');
  await expect(guest.rename(owner.root, 'secret', guest.root, 'stolen')).rejects.toThrow('XDEV');
  expect(fingerprint(other)).toBe(before);
});

test('a read-only grant changes nothing', async () => {
  const id = await servers.volume();
  await upload(host, id, '/folder/file', 'text', { force: true });
  const guest = await servers.guest(host, { volumeId: id, readOnly: true });
  const folder = await guest.lookUp(guest.root, 'folder');
  const [file, before] = [await guest.lookUp(folder, 'file'), fingerprint(id)];
  const changes = await Promise.allSettled([
    guest.write(file, 'x'),
    guest.set(file, { size: 0 }),
    guest.createOrOpen(folder, 'file', { size: 0 }),
    guest.makeFolder(folder, 'new'),
    guest.makeLink(folder, 'new', 'file'),
    guest.makeSpecial(folder, 'new', KINDS.fifo, 0o600),
    guest.link(file, folder, 'new'),
    guest.rename(folder, 'file', folder, 'new'),
    guest.remove(folder, 'file'),
    guest.removeFolder(guest.root, 'folder'),
  ]);
  expect(changes.map(({ reason }) => reason?.message)).toEqual(times(10, () => 'ROFS'));
  expect([await guest.text(file), fingerprint(id)]).toEqual(['text', before]);
});

test('root leaves no setuid file and no device, and a pipe holds up nothing', async () => {
  const { id, guest } = await neighbours();
  const file = await guest.create(guest.root, 'file', { mode: 0o6755 });
  expect(await guest.stat(file)).toMatchObject({ mode: 0o755 });
  expect(await guest.set(file, { mode: 0o6711 })).toMatchObject({ mode: 0o711 });
  for (const kind of [KINDS.block, KINDS.character]) {
    await expect(guest.makeSpecial(guest.root, 'device', kind, 0o666)).rejects.toThrow('PERM');
  }
  const disguised = await guest.create(guest.root, 'disguised', { mode: 0o20_666 });
  expect(await guest.stat(disguised)).toMatchObject({ kind: KINDS.file });
  const pipe = await guest.makeSpecial(guest.root, 'pipe', KINDS.fifo, 0o6666);
  await expect(guest.read(pipe)).rejects.toThrow('INVAL');
  expect(await guest.set(pipe, { mode: 0o4600 })).toMatchObject({ kind: KINDS.fifo, mode: 0o600 });
  expect(dangers(id)).toBe('');
});

test('a guest that floods the server takes a bounded share, and its neighbour is served', async () => {
  const { guest, owner, secret } = await neighbours();
  const file = await guest.put(guest.root, 'file', Buffer.alloc(MIB));
  const proc = `/proc/${host.exports.pid}`;
  let closed = 0;
  for (let count = 0; count < 60; count++) {
    const client = await reach(host, guest.address);
    void client.closed.then(() => closed++);
    // It never reads the answers.
    if (count < 15) client.socket.pause();
    for (let call = 0; call < 100; call++) client.read(file).catch(() => undefined);
  }
  await expect.poll(() => closed).toBeGreaterThan(20);
  expect(await owner.text(secret)).toBe('theirs');
  expect(readdirSync(`${proc}/task`).length).toBeLessThan(40);
  expect(Number(/VmHWM:\s*(\d+)/.exec(readFileSync(`${proc}/status`, 'utf8'))[1])).toBeLessThan(64 * 1024);
  await host.exports.revoke(guest.address);
  await expect.poll(() => readdirSync(`${proc}/task`).length).toBeLessThan(10);
});

test('a record that is too long ends its connection, and one in fragments is answered', async () => {
  const { guest } = await neighbours();
  const message = guest.message(NFS, 1, xdr(guest.root));
  const answered = new Promise((resolve) => guest.socket.once('data', resolve));
  const [first, last] = [message.subarray(0, 7), message.subarray(7)];
  guest.socket.write(Buffer.concat([xdr(first.length), first, xdr(2 ** 31 + last.length), last]));
  expect((await answered).subarray(4, 36)).toEqual(xdr(guest.xid, 1, 0, 0, 0, 0, 0, KINDS.folder));
  guest.socket.write(xdr(2 ** 32 - 1));
  await guest.closed;
});

test('spoiled calls end no more than their connection, and leave the count exact', async () => {
  const { id, other, guest, secret } = await neighbours();
  const [pid, before, { root, address }] = [host.exports.pid, fingerprint(other), guest];
  const [file, folder] = [await guest.put(root, 'a', 'text'), await guest.makeFolder(root, 'b')];
  const [link, pipe] = [await guest.makeLink(root, 'c', '/'), await guest.makeSpecial(root, 'd', KINDS.fifo, 0o666)];
  await guest.link(file, folder, 'kept');

  const handle = fc.constantFrom(root, root, root, folder, file, file, link, pipe, secret);
  const word = fc.constantFrom(0, 1, 2, 3, 7, 0o6777, 4096, 2 ** 31, 2 ** 32 - 1);
  const long = fc.constantFrom(0n, 1n, 5000n, 2n ** 20n, 2n ** 32n, 2n ** 63n - 1n, 2n ** 63n, 2n ** 64n - 1n);
  const entry = fc.tuple(handle, fc.oneof({ weight: 4, arbitrary: fc.constantFrom(...'abcdefg') }, hostileText));
  const wanted = fc.record({ mode: word, uid: word, gid: word, size: long, mtime: word }, { requiredKeys: [] });
  const [attributes, is] = [wanted.map(settable), fc.constant];
  const argumentsOf = {
    ...{ 1: [handle], 2: [handle, attributes, is(0)], 3: [entry], 4: [handle, word], 5: [handle] },
    ...{ 6: [handle, long, word], 7: [handle, long, is(4), word, is('data')], 8: [entry, word, attributes] },
    ...{ 9: [entry, attributes], 10: [entry, attributes, hostileText], 11: [entry, word, attributes, long] },
    ...{ 12: [entry], 13: [entry], 14: [entry, entry], 15: [handle, entry], 16: [handle, long, long, word] },
    ...{ 17: [handle, long, long, word, word], 18: [handle], 19: [handle], 20: [handle], 21: [handle], 22: [] },
  };
  const calls = Object.entries(argumentsOf).map(([number, parts]) => fc.tuple(is(Number(number)), ...parts));
  const damage = fc.option(fc.tuple(fc.nat(60), word, fc.boolean()), { freq: 2 });
  const program = fc.constantFrom(...times(15, () => NFS), MOUNT);

  let [client, successes] = [guest, 0];
  const samples = await fc.sample(fc.tuple(program, fc.oneof(...calls), damage), { seed: SEED, numRuns: 4000 });
  for (const [to, [procedure, ...args], spoil] of samples) {
    let message = client.message(to, procedure, xdr(args));
    if (spoil) {
      const at = 4 + ((4 * spoil[0]) % (message.length - 4));
      message.writeUInt32BE(spoil[1], at);
      if (spoil[2]) message = message.subarray(0, at + 3);
    }
    const reply = await client.send(message).catch(() => undefined);
    if (!reply) client = await reach(host, address);
    else if (reply.rest.subarray(0, 24).equals(xdr(1, 0, 0, 0, 0, 0))) successes++;
  }
  expect(successes).toBeGreaterThan(400);
  expect([host.exports.pid, servers.log, dangers(id), fingerprint(other)]).toEqual([pid, [], '', before]);
  expect(await servers.used(id)).toBe(servers.measure(id));
});
