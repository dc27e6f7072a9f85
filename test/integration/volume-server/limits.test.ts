// A volume's limit, as two hosts keep it.
import { rmSync, statSync, writeFileSync } from 'node:fs';
import { afterAll, expect, test } from 'vitest';
import { Random } from '../../chaos/random.ts';
import { MIB } from '../../../domain/manifest.ts';
import { diskSpace } from '../../../store/disk-space.ts';
import { SEED } from '../../support/hostile.ts';
import { times } from '../../support/size.ts';
import { SmallDisk } from '../../support/small-disk.ts';
import { crash, NAME, upload, VolumeServers } from '../../support/volume-servers.ts';

const servers = new VolumeServers();
const [a, b] = await servers.start(2);
afterAll(() => servers.stop());

/** Writes until the volume is full. */
async function fill(guest, file, bytes = 64 * 1024) {
  const writing = async () => {
    for (let offset = 0; ; offset += bytes) await guest.write(file, Buffer.alloc(bytes), offset);
  };
  await expect(writing()).rejects.toThrow('NOSPC');
}

test('names and lengths are counted, and come back when they go', async () => {
  const id = await servers.volume(MIB);
  const [one, two] = [await servers.guest(a, id), await servers.guest(b, id)];
  const { root } = one;
  const expectUsed = async (bytes) => expect(await two.space(root)).toMatchObject({ total: MIB, free: MIB - bytes });
  const file = await one.put(await one.makeFolder(root, 'folder'), 'file', 'text');
  await expectUsed(2 * NAME + 4);
  await one.link(file, root, 'second');
  await one.set(file, { size: 500_000 });
  await expectUsed(3 * NAME + 500_000);
  await expect(one.set(file, { size: MIB })).rejects.toThrow('NOSPC');
  await expect(one.write(file, 'far', 2 ** 40)).rejects.toThrow('NOSPC');
  await one.set(file, { size: 1000 });
  await a.files.remove(id, '/folder');
  await expectUsed(NAME + 1000);
  await one.put(root, 'newer', 'ab');
  await one.rename(root, 'newer', root, 'second');
  await expectUsed(NAME + 2);
  await one.remove(root, 'second');
  await expectUsed(0);
});

test('racing writers on two hosts never pass the limit, and only they are refused', async () => {
  const [id, other] = [await servers.volume(16 * MIB), await servers.volume()];
  const guests = await Promise.all([a, a, b, b].map((host) => servers.guest(host, id, other)));
  const files = await Promise.all(guests.map((guest, at) => guest.create(guest.root, `${at}`)));
  await Promise.all(guests.map((guest, at) => fill(guest, files[at])));
  expect(servers.measure(id)).toBeLessThanOrEqual(16 * MIB);
  expect(servers.measure(id)).toBeGreaterThan(15 * MIB);
  await expect.poll(() => servers.used(id)).toBe(servers.measure(id));
  const [guest] = guests;
  await guest.put(await guest.mount(`/${other}`), 'file', Buffer.alloc(MIB));

  // Over its limit, it can still be read, overwritten and emptied.
  await b.folders.setLimit(id, MIB);
  await expect(guest.makeFolder(guest.root, 'new')).rejects.toThrow('NOSPC');
  await expect(upload(b, id, '/new', '')).rejects.toMatchObject({ kind: 'exhausted' });
  await guest.write(await guest.createOrOpen(guest.root, '0', {}), 'text', 0, 2);
  for (const at of files.keys()) await guest.remove(guest.root, `${at}`);
  await upload(b, id, '/new', Buffer.alloc(MIB - NAME));
});

test('guests on two hosts that fight over the same files cannot make the count too low', async () => {
  const id = await servers.volume(4 * MIB);
  const guests = await Promise.all([a, b, a, b].map((host) => servers.guest(host, id)));
  const fight = async (guest, at) => {
    const [random, { root }] = [new Random(`${SEED} ${at}`), guest];
    const name = () => random.pick(['x', 'y']);
    const open = () => guest.createOrOpen(root, name(), { mode: 0o600 });
    const moves = [
      async () => guest.write(await open(), 'end', random.between(0, MIB)),
      async () => guest.set(await open(), { size: random.pick([0, MIB]) }),
      async () => guest.link(await open(), root, name()),
      () => guest.rename(root, name(), root, name()),
      () => guest.remove(root, name()),
    ];
    for (let move = 0; move < 150; move++) {
      await random
        .pick(moves)()
        .catch(({ message }) => expect(message).toMatch(/^(NOENT|EXIST|STALE|NOSPC)$/));
    }
  };
  // So that no refund is lost in a count that has reached nothing.
  await upload(a, id, '/kept', Buffer.alloc(MIB));
  await Promise.all(guests.map(fight));
  await Promise.all([a, b].map((host) => host.folders.usage(id)));
  expect(await servers.used(id)).toBeGreaterThanOrEqual(servers.measure(id));
});

test('the count heals after a crash, when only another host looks at the volume', async () => {
  const id = await servers.volume();
  const guest = await servers.guest(b, id);
  const file = await guest.put(guest.root, 'file', 'synced');
  await guest.link(file, guest.root, 'second');
  await guest.write(file, 'more', 6);
  await crash(b);
  const listed = async () => (await a.folders.list({ limit: 99 })).find((usage) => usage.id === id).usedBytes;
  await expect.poll(listed).toBe(2 * NAME + 10);
});

test('a volume that only seems full is counted again', async () => {
  const id = await servers.volume(MIB);
  await upload(a, id, '/file', Buffer.alloc(MIB - NAME));
  rmSync(servers.pathOf(id, 'files/file'));
  await expect.poll(() => upload(b, id, '/new', 'text').catch(({ kind }) => kind)).toMatchObject({ size: 4 });
  expect(await servers.used(id)).toBe(NAME + 4);
});

test('a damaged count takes no writes until the limit is set again', async () => {
  const id = await servers.volume(MIB);
  writeFileSync(servers.pathOf(id, 'files/file'), 'text');
  writeFileSync(servers.pathOf(id, 'account.json'), 'damaged');
  await expect(upload(a, id, '/new', '')).rejects.toMatchObject({ kind: 'exhausted' });
  await b.folders.setLimit(id, MIB);
  await expect.poll(() => servers.used(id)).toBe(NAME + 4);
  await upload(a, id, '/new', '');
});

test('volumes leave the disk enough for sandboxes to start, also by filling holes', async ({ onTestFinished }) => {
  const [disk, others] = [new SmallDisk('40m'), new VolumeServers()];
  onTestFinished(() => others.stop().then(() => disk.remove()));
  const [host] = await others.start(1, disk.path);
  const [id, second] = await Promise.all(times(2, () => others.volume(1024 * MIB)));
  const guest = await others.guest(host, id);
  await upload(host, second, '/small', 'text');
  await fill(guest, await guest.create(guest.root, 'file', { size: 512 * MIB }), MIB / 2);
  expect(statSync(others.pathOf(id, 'files/file')).blocks * 512).toBeGreaterThan(30 * MIB);
  expect((await guest.space(guest.root)).available).toBeLessThan(MIB);
  await expect(upload(host, second, '/large', Buffer.alloc(4 * MIB))).rejects.toThrow(
    'The disk that holds the volumes',
  );
  expect(diskSpace(disk.path).spareBytes).toBeGreaterThan(0);
});
