// What one team's pulls leave for another's, with a real registry and the real converter.
import { randomUUID } from 'node:crypto';
import { createReadStream } from 'node:fs';
import { pino } from 'pino';
import { afterAll, beforeAll, expect, onTestFinished, test, vi } from 'vitest';
import { Keyring } from '../../../api/http/keyring.ts';
import { ImageTemplates } from '../../../api/templates/images.ts';
import { TeamCatalog } from '../../../api/templates/team-catalog.ts';
import { ClusterSecret } from '../../../domain/secrets.ts';
import { DEFAULT_TEAM, ownerOf } from '../../../domain/teams.ts';
import { Images } from '../../../host/builds/images.ts';
import { LogWriters } from '../../../host/builds/log.ts';
import { RegistryClient } from '../../../host/images/index.ts';
import { layerReader } from '../../../host/snapshots/layer-reader.ts';
import { BuildCache } from '../../../store/build-cache.ts';
import { BuildLogs } from '../../../store/build-logs.ts';
import { Builds } from '../../../store/builds.ts';
import { DirectoryStore } from '../../../store/directory-store.ts';
import { keys } from '../../../store/keys.ts';
import { Pullers } from '../../../store/pullers.ts';
import { Uploads } from '../../../store/uploads.ts';
import { overlaybdLayers, startImageDisks } from '../../support/image-disks.ts';
import { listen, serveImage } from '../../support/image-server.ts';
import { file, image, layer, ociArchive } from '../../support/images.ts';
import { REGISTRY_LOGIN, startRegistry } from '../../support/registry.ts';
import { folderWith } from '../../support/setup.ts';

const size = { cpuCount: 1, memoryMiB: 256 };
const logger = pino({ level: 'silent' });

let disks, open, guarded, lazy;
beforeAll(async () => {
  [disks, open, guarded] = await Promise.all([startImageDisks(), startRegistry(), startRegistry({ auth: 'bearer' })]);
  [lazy] = await overlaybdLayers([[file('a', 'private')]]);
});
afterAll(() => Promise.all([disks?.stop(), open?.stop(), guarded?.stop()]));

/** A host with a login for `guarded`, and two teams that may reach the registries on loopback. */
async function host({ mirror } = {}) {
  const [store, secret] = [new DirectoryStore(await folderWith()), new ClusterSecret('s'.repeat(64))];
  const keyring = new Keyring({ store, secret, logger, apiKey: 'root' });
  const red = await keyring.addTeam('red', { privateRegistries: true });
  const blue = await keyring.addTeam('blue', { privateRegistries: true });
  const config = JSON.stringify({ auths: { [guarded.host]: REGISTRY_LOGIN } });
  const env = { DOCKER_CONFIG: await folderWith({ 'config.json': config }) };
  const registry = new RegistryClient({ env, mirror, retry: { attempts: 1 } });
  onTestFinished(() => registry.close());
  const [builds, uploads] = [new Builds(store, secret), new Uploads(store)];
  async function uploadLayer(id) {
    await store.upload(keys.layer(id), createReadStream(disks.blocks.layerPath(id)));
    return store.size(keys.layer(id));
  }
  const images = new Images({
    ...disks,
    store,
    secret,
    registry,
    builds,
    uploads,
    pullers: new Pullers(store),
    cache: new BuildCache(store),
    logs: new LogWriters(new BuildLogs(store), logger),
    persister: { uploadLayer },
  });

  /** As a build's workflow does. `from` is a stage's, or an archive. Returns the layers. */
  async function pull(team, from) {
    const [teamId, hash, stage] = [ownerOf(team), 'a'.repeat(64), { buildId: randomUUID(), stage: 0 }];
    if (Buffer.isBuffer(from)) await uploads.save(hash, [from], teamId);
    const stages = [{ from: Buffer.isBuffer(from) ? { archive: hash } : from, steps: [] }];
    const found = await uploads.find(hash, teamId);
    const plan = { teamId, size, stages, start: {}, force: false, uploads: found ? { [hash]: found } : {} };
    await builds.savePlan(stage.buildId, plan);
    const { layers: sources } = await images.resolvePlanned(stage);
    for (let done = []; ;) {
      const { layers, next } = await images.findLayers(stage, sources, done);
      if (!next) return layers;
      done = [...layers, await images.convert(next, randomUUID())];
    }
  }

  const client = { withDeadline: (_, call) => call(), workflow: { execute: (_, { args }) => images.inspect(...args) } };
  /** Every team's templates exist. */
  const catalog = { find: async (id) => ({ id, tags: [{ tag: 'default', build: {} }] }) };
  const apiServer = () => {
    const templates = new ImageTemplates({ client, store, secret });
    return async (team, name) =>
      (await templates.ofImage(new TeamCatalog(catalog, keyring, { team }), name, size, [])).template.id;
  };
  return { keyring, red, blue, pull, apiServer, read: layerReader({ store, registry, secret }) };
}

/** The same manifest and config, with other bytes for each layer. */
const forged = (real) => ({ ...real, layers: real.layers.map((it) => ({ ...it, bytes: Buffer.alloc(it.size) })) });

async function registryWith(root) {
  return { image: `${(await listen((req, res) => serveImage(root, req, res))).host}/app` };
}

test("the host's login serves only the teams that the operator names, and a team's own serves it alone", async () => {
  const { keyring, red, blue, pull } = await host({ mirror: guarded.host });
  const name = await guarded.push('library/private', image([layer([file('a')])]));
  const refusal = 'aenv team set blue --host-logins';
  await pull(DEFAULT_TEAM, { image: name });
  await pull(red, { image: name, credentials: REGISTRY_LOGIN });
  for (const each of [name, 'private']) await expect(pull(blue, { image: each })).rejects.toThrow(refusal);

  await keyring.changeTeam('blue', { hostLogins: true });
  for (const each of [name, 'private']) expect(await pull(blue, { image: each })).toHaveLength(1);
  await keyring.changeTeam('blue', { hostLogins: false });
  await expect(pull(blue, { image: name })).rejects.toThrow(refusal);
});

test('a registry on loopback serves only the teams that the operator names, except as the mirror', async () => {
  const { keyring, red, pull } = await host({ mirror: open.host });
  const name = await open.push('library/local', image([layer([file('a')])]));
  await keyring.changeTeam('red', { privateRegistries: false });
  for (const each of [name, name.replace('127.0.0.1', 'localhost')]) {
    await expect(pull(red, { image: each })).rejects.toThrow('aenv team set red --private-registries');
  }
  expect(
    open.manifestRequests.filter((request) => request.includes('library/local') && !request.startsWith('PUT')),
  ).toEqual([]);
  expect(await pull(red, { image: 'local' })).toHaveLength(1);
});

test.each([
  ['default', ({ red, blue }) => [DEFAULT_TEAM, red, blue]],
  ['a team', ({ red, blue }) => [red, blue, DEFAULT_TEAM]],
])(
  'what %s has converted goes to each team that downloads the whole blob once, and to no other',
  async (_, orderOf) => {
    const { pull, ...teams } = await host();
    const [first, ...others] = orderOf(teams);
    const app = image([layer([file('a', randomUUID())], 'none'), layer([file('b')])]);
    const from = { image: await guarded.push('converted', app), credentials: REGISTRY_LOGIN };
    const layers = await pull(first, from);
    for (const team of others) {
      for (const claim of [await registryWith(forged(app)), ociArchive({ app: forged(app) })]) {
        await expect(pull(team, claim)).rejects.toThrow('does not match its digest');
      }
      expect([await pull(team, from), await pull(team, from)]).toEqual([layers, layers]);
    }
    expect(guarded.downloaded(app.layers[0].digest).requests).toBe(3);
  },
);

test("a layer in overlaybd form is read from its own team's source, whoever else names its digest", async () => {
  const { red, blue, pull, read } = await host();
  const app = image([lazy]);
  const [real] = await pull(red, { image: await guarded.push('lazy', app), credentials: REGISTRY_LOGIN });
  const [uploaded] = await pull(DEFAULT_TEAM, ociArchive({ app }));
  await expect(pull(blue, ociArchive({ app: forged(app) }))).rejects.toThrow('does not match its digest');
  const [claimed] = await pull(blue, await registryWith(forged(app)));
  const start = lazy.bytes.subarray(0, 16);
  expect(await Promise.all([real, uploaded, claimed].map(({ id }) => read(id, 0, 16)))).toEqual([
    start,
    start,
    Buffer.alloc(16),
  ]);
});

test.each([
  ['hostLogins', '--host-logins'],
  ['privateRegistries', '--private-registries'],
])('lazy reads stop when a team loses %s, and go on when it has that again', async (access, remedy) => {
  vi.useFakeTimers({ toFake: ['performance'] });
  onTestFinished(() => void vi.useRealTimers());
  const { keyring, red, pull, read } = await host();
  await keyring.changeTeam('red', { hostLogins: true });
  const [{ id }] = await pull(red, { image: await guarded.push('lazy', image([lazy])) });
  expect(await read(id, 0, 16)).toHaveLength(16);
  await keyring.changeTeam('red', { [access]: false });
  vi.advanceTimersByTime(5_000);
  await expect(read(id, 0, 16)).rejects.toThrow(remedy);
  await keyring.changeTeam('red', { [access]: true });
  expect(await read(id, 0, 16)).toHaveLength(16);
});

test("a create gets neither another team's look-up nor its template", async () => {
  const { keyring, red, blue, apiServer } = await host();
  const app = image([layer([file('a')])]);
  const name = await guarded.push('created:1', app);
  const create = apiServer();
  await keyring.changeTeam('red', { hostLogins: true });
  for (const each of [name, `${name}@${app.digest}`]) {
    const [ofDefault, ofRed, ofBlue] = await Promise.allSettled(
      [DEFAULT_TEAM, red, blue].map((team) => create(team, each)),
    );
    expect(new Set([ofDefault.value, ofRed.value, undefined]).size).toBe(3);
    expect(ofBlue.reason.message).toContain('--host-logins');
    for (const server of [create, apiServer()]) await expect(server(blue, each)).rejects.toThrow('--host-logins');
  }
});

test("while a registry is failing, only a team's own last answer stands", async () => {
  const { red, blue, apiServer } = await host();
  const app = image([layer([file('a')])]);
  let isFailing = false;
  const registry = await listen((req, res) => (isFailing ? res.writeHead(400).end() : serveImage(app, req, res)));
  const name = `${registry.host}/app:1`;
  const template = await apiServer()(red, name);
  isFailing = true;
  expect(await apiServer()(red, name)).toBe(template);
  for (const team of [blue, DEFAULT_TEAM]) await expect(apiServer()(team, name)).rejects.toThrow('answered 400');
});
