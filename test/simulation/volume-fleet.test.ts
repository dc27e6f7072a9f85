// Volumes with two API servers, and hosts whose calls pass through traffic threads.
import { createHash, randomBytes } from 'node:crypto';
import { once } from 'node:events';
import { readdirSync } from 'node:fs';
import { join } from 'node:path';
import { json } from 'node:stream/consumers';
import { setTimeout as sleep } from 'node:timers/promises';
import { Volume } from 'e2b';
import { afterAll, beforeAll, expect, test } from 'vitest';
import { eventually, WITH_THREADS } from '../support/server.ts';
import { addTeam } from '../support/teams.ts';
import { openContent } from '../support/volumes.ts';
import { simulatedFleet } from './harness/index.ts';

const MIB = 2 ** 20;
const CHUNK = randomBytes(MIB);
/** Far more than all the sockets on the way hold. */
const LARGE_MIB = 256;

let fleet, one, two, folder, hosts;
beforeAll(async () => {
  fleet = await simulatedFleet({ hosts: 1 });
  [one, two] = fleet.apiServers;
  folder = join(fleet.simulation.folder, 'volumes');
});
afterAll(() => fleet?.destroy());

const via = ({ url }) => ({ apiUrl: url });
const usedOf = async ({ volumeId }) => (await one.api('GET', `/volumes/${volumeId}`)).body.usedBytes;

/** False if the reader takes no more for a while. A slow machine can only make this give up too early. */
const send = async (outgoing) =>
  outgoing.write(CHUNK) || Promise.race([once(outgoing, 'drain').then(() => true), sleep(500, false)]);

test('without the setting a create is refused with its name, and works once hosts have it', async () => {
  await expect(Volume.create('data')).rejects.toThrow(/400.*AENV_VOLUMES_DIR/);
  expect(await Volume.list()).toEqual([]);
  await fleet.hosts[0].destroy();
  hosts = await Promise.all([1, 2].map(() => fleet.addHost({ AENV_VOLUMES_DIR: folder, ...WITH_THREADS })));
  await Promise.all(fleet.apiServers.map((server) => server.api('GET', '/nodes')));
  expect(await Volume.destroy((await Volume.create('data')).volumeId)).toBe(true);
});

test('of creates that race for a name through two API servers, one wins and the others leave no folder', async () => {
  const names = ['same', 'same', 'same', 'same', 'same', 'same', 'a', 'b', 'c', 'd'];
  const answers = await Promise.all(
    names.map((name, at) => fleet.apiServers[at % 2].api('POST', '/volumes', { name })),
  );
  expect(answers.map(({ status }) => status).sort()).toEqual([...Array(5).fill(201), ...Array(5).fill(400)]);
  const listed = await Volume.list(two.options);
  expect(listed.map(({ name }) => name)).toEqual(['a', 'b', 'c', 'd', 'same']);
  expect(
    readdirSync(join(folder, 'data'))
      .filter((name) => name.length === 36)
      .sort(),
  ).toEqual(listed.map(({ volumeId }) => volumeId).sort());
});

test("a new team's token works on another API server at once, and ends there with its key", async () => {
  const team = await addTeam(one, 'fresh');
  const volume = await Volume.create('data', team.options);
  await volume.writeFile('/file', 'text', via(two));
  await one.api('DELETE', `/keys/${team.keyName}`);
  await expect.poll(() => volume.readFile('/file', via(two)).catch(({ name }) => name)).toBe('AuthenticationError');
});

test('an upload that breaks off leaves the old file, and one that is refused is answered before its end', async () => {
  const volume = await Volume.create('broken');
  await volume.writeFile('/file', 'before', via(one));
  const before = await usedOf(volume);
  const { outgoing } = openContent(one, volume, 'PUT', 'file?path=/file&force=true');
  outgoing.write(CHUNK);
  await eventually(async () => (await usedOf(volume)) > before + MIB / 2);
  outgoing.destroy();
  await eventually(async () => (await usedOf(volume)) === before);
  expect(await volume.readFile('/file', via(two))).toBe('before');

  const refused = openContent(one, volume, 'PUT', 'file?path=/file');
  expect(await json(await refused.answer)).toMatchObject({ code: 'conflict' });
  refused.outgoing.destroy();
});

test('bytes pass no faster than their reader takes them', async () => {
  const volume = await Volume.create('large');
  const { outgoing, answer } = openContent(one, volume, 'PUT', 'file?path=/file');
  const hash = createHash('sha256');
  let sent = 0;
  const more = () => (hash.update(CHUNK), sent++, send(outgoing));
  await more();
  await eventually(async () => (await usedOf(volume)) > MIB / 2);
  for (const host of hosts) host.process.kill('SIGSTOP');
  try {
    while (sent < LARGE_MIB && (await more()));
  } finally {
    for (const host of hosts) host.process.kill('SIGCONT');
  }
  expect(sent).toBeLessThan(LARGE_MIB / 2);
  while (sent < LARGE_MIB) await more();
  outgoing.end();
  expect(await json(await answer)).toMatchObject({ size: LARGE_MIB * MIB });

  const read = createHash('sha256');
  for await (const chunk of await openContent(two, volume, 'GET', 'file?path=/file').answer) read.update(chunk);
  expect(read.digest('hex')).toBe(hash.digest('hex'));
  await Volume.destroy(volume.volumeId);
});

test('files are read and written while Temporal, the database and a host are down', async () => {
  const volumes = await Promise.all([...'0123456789'].map((digit) => Volume.create(`outage-${digit}`)));
  await hosts[0].stop('SIGKILL');
  await Promise.all([fleet.killTemporal(), fleet.database.stop()]);
  for (const volume of volumes) {
    await volume.writeFile('/file', volume.name, via(one));
    expect(await volume.readFile('/file', via(two))).toBe(volume.name);
  }
  await hosts[1].stop('SIGKILL');
  await expect(volumes[0].readFile('/file', via(one))).rejects.toThrow(/cannot be reached/);
  expect((await one.api('GET', '/volumes/outage-0')).body).toMatchObject({ sizeMB: 65_536, usedBytes: null });
});
