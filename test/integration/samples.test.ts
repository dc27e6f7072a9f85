// What releases have left with their users, opened by today's code. `npm run record` makes the samples.
import { cpSync, globSync, readFileSync, statSync, writeFileSync } from 'node:fs';
import { basename, join } from 'node:path';
import { historyFromJSON } from '@temporalio/common/lib/proto-utils';
import { DefaultLogger, Runtime, Worker } from '@temporalio/worker';
import { execa } from 'execa';
import { pino } from 'pino';
import { beforeAll, describe, expect, onTestFinished, test, vi } from 'vitest';
import { z } from 'zod';
import { Keyring } from '../../api/http/keyring.ts';
import { VERSION } from '../../config/version.ts';
import { listAuditEntries } from '../../db/audit.ts';
import { Database } from '../../db/database.ts';
import { listEvents } from '../../db/events.ts';
import { bindFleet } from '../../db/meta.ts';
import { SandboxIndex } from '../../db/sandboxes.ts';
import { StoredObjects } from '../../db/stored-objects.ts';
import { sumUsage } from '../../db/usage.ts';
import { listDeliveries } from '../../db/webhook-attempts.ts';
import { KeysRecord } from '../../domain/api-keys.ts';
import { ExtensionParams } from '../../domain/extension.ts';
import { drivesOf, layersOf, Manifest, MIB } from '../../domain/manifest.ts';
import { NEWEST_FORMAT } from '../../domain/record.ts';
import { ClusterSecret } from '../../domain/secrets.ts';
import { DEFAULT_TEAM_ID } from '../../domain/teams.ts';
import { GREETING } from '../../host/agent/frames.ts';
import { Ledger } from '../../host/sandboxes/ledger.ts';
import { LocalSnapshots } from '../../host/snapshots/local.ts';
import { Recorder } from '../../host/timeline/recorder.ts';
import { readVmmRecord } from '../../host/vmm/folder.ts';
import { homeVolumesDir } from '../../host/volumes/folder.ts';
import { BuildLogs } from '../../store/build-logs.ts';
import { Builds } from '../../store/builds.ts';
import { CacheMounts } from '../../store/cache-mounts.ts';
import { Catalog } from '../../store/catalog.ts';
import { DirectoryStore } from '../../store/directory-store.ts';
import { Exports } from '../../store/exports.ts';
import { readLastStart } from '../../store/home.ts';
import { fleetRecord, joinFleet } from '../../store/fleet.ts';
import { storedHosts } from '../../store/hosts.ts';
import { keys } from '../../store/keys.ts';
import { getRecord } from '../../store/records.ts';
import { SandboxRecords } from '../../store/sandbox-records.ts';
import { TeamSecrets } from '../../store/team-secrets.ts';
import { VolumeRecords } from '../../store/volumes.ts';
import { Webhooks } from '../../store/webhooks.ts';
import { workflowBundle } from '../../temporal/bundle.ts';
import * as workflows from '../../workflows/index.ts';
import { playConversation } from '../samples/agent.ts';
import {
  FORMATS,
  restoreDatabase,
  restoreRecords,
  restoreVolumes,
  SAMPLE_DISK,
  SAMPLE_SECRET,
  SEALED,
} from '../samples/formats.ts';
import { readHistories, startOf } from '../samples/histories.ts';
import { killServer, startBlocks, temporaryHome, textAt } from '../support/blocks.ts';
import { AENV, freePort } from '../support/server.ts';
import { setupOptions } from '../support/toolchain.ts';
import { download, upload, VolumeServers } from '../support/volume-servers.ts';

const storedManifest = (store, id) => getRecord(store, keys.manifest(id), Manifest);
const secret = new ClusterSecret(SAMPLE_SECRET);
const logger = pino({ level: 'silent' });
const upTo = (last) => Array.from({ length: last }, (_, index) => index + 1);

async function restored(folder) {
  const home = await temporaryHome();
  restoreRecords(folder, home);
  return { home, store: new DirectoryStore(join(home, 'store')) };
}

describe('recorded histories', () => {
  const recorded = readHistories();
  let options;
  beforeAll(async () => {
    Runtime.install({ logger: new DefaultLogger('ERROR', () => undefined) });
    options = { workflowBundle: await workflowBundle(setupOptions.cacheDir) };
  });

  async function failuresOf(samples) {
    const failures = [];
    const histories = samples.map(({ history }) => ({
      workflowId: startOf(history).workflowId,
      history: historyFromJSON(history),
    }));
    for await (const { workflowId, error } of Worker.runReplayHistories(options, histories)) {
      if (error) failures.push(`${workflowId}: ${error.message}`);
    }
    return failures;
  }

  test('this release has one of every workflow', () => {
    const ours = recorded.filter(({ name }) => name.split(/[+/]/)[0] === VERSION);
    const types = new Set(ours.map(({ history }) => startOf(history).workflowType.name));
    expect(types).toEqual(new Set(Object.keys(workflows)));
  });

  test('all replay', async () => {
    expect(await failuresOf(recorded)).toEqual([]);
  });

  test('one that the code would not have written does not', async () => {
    const { history } = recorded.find(({ name }) => name.endsWith('/sandbox-whole-life.json.gz'));
    const changed = JSON.parse(JSON.stringify(history).replaceAll('"captureMachine"', '"somethingElse"'));
    expect(await failuresOf([{ history: changed }])).toEqual([expect.stringMatching(/nondeterminism/i)]);
  });
});

/** Of its built templates and its snapshots, by format. */
const DEFAULT_TEAM_NAMES = {
  1: [['base', 'sample'], ['saved']],
  2: [
    ['base', 'busybox', 'docker.io/library/busybox:1', 'sample'],
    ['saved', undefined],
  ],
};

describe.for(upTo(NEWEST_FORMAT))('format %i', (format) => {
  const folder = join(FORMATS, String(format));

  test("the store's fleet, templates, snapshots and builds open", async () => {
    const { store } = await restored(folder);
    await joinFleet(store, secret);
    expect(await storedHosts(store)).toMatchObject([{ name: expect.stringMatching(/^sample-/) }]);

    const catalog = new Catalog(store);
    const namesOf = async (kind) => (await catalog.list(kind, { limit: 9 })).templates.map(({ name }) => name).sort();
    expect([await namesOf('built'), await namesOf('snapshots')]).toEqual(DEFAULT_TEAM_NAMES[format]);
    for (const name of ['base', 'sample', 'saved']) {
      const { build } = await catalog.resolve({ name, tag: 'default' });
      const manifest = await storedManifest(store, build.snapshot.id);
      expect(manifest.memory.layers.length).toBeGreaterThan(0);
      for (const { id } of layersOf(manifest)) expect(await store.size(keys.layer(id))).toBeDefined();
    }

    const { build } = await catalog.resolve({ name: 'sample', tag: 'default' });
    const builds = new Builds(store, secret);
    expect(await builds.get(build.id)).toMatchObject({ status: 'ready' });
    expect(JSON.stringify(await builds.plan(build.id))).toContain('echo built');
    expect(JSON.stringify(await new BuildLogs(store).read(build.id))).toContain('built');
  });

  test("a home's ledger, machines and snapshots open", async () => {
    const { home, store } = await restored(folder);
    expect(await readLastStart(home)).toMatchObject({ port: expect.any(Number) });
    const ledger = await Ledger.open(join(home, 'host/ledger'), logger);
    const machines = ledger.all().flatMap(({ machine }) => machine ?? []);
    expect(machines.map(({ name }) => readVmmRecord(join(home, 'host/machines', name)))).toContainEqual(
      expect.objectContaining({ origin: 'restore', started: true }),
    );
    const snapshots = await LocalSnapshots.open({ directory: join(home, 'host/snapshots'), store });
    const { build } = await new Catalog(store).resolve({ name: 'saved', tag: 'default' });
    expect(await snapshots.find(build.snapshot.id)).toEqual(await storedManifest(store, build.snapshot.id));
  });

  test.for(['sealed.layer', 'stored.layer'])('%s and the writable layer above it read as written', async (file) => {
    const { name, bytes, layerId, sealed, unsealed } = SAMPLE_DISK;
    const home = await temporaryHome();
    const { blocks } = await startBlocks({ home });
    // An export outlives only the serving process, so the next of those is to find it.
    cpSync(join(folder, 'exports'), join(home, 'blockd/exports'), { recursive: true });
    for (const place of ['layers', 'blockd/pins']) cpSync(join(folder, file), join(home, place, layerId));
    await killServer(blocks);
    const layerAlone = await blocks.openDisk('alone', { layers: [{ id: layerId }], bytes });
    expect(await textAt(layerAlone, sealed.offset, sealed.text.length)).toBe(sealed.text);
    const adopted = await blocks.openDisk(name, { layers: [], bytes });
    expect(await textAt(adopted, unsealed.offset, unsealed.text.length)).toBe(unsealed.text);
  });
});

describe.for(upTo(NEWEST_FORMAT).slice(1))('what format %i has beyond the first:', (format) => {
  const folder = join(FORMATS, String(format));

  /** Exports and events expire, so it sets the clock to an hour after the recording began. */
  async function restoredTeam() {
    const { home, store } = await restored(folder);
    const keyring = new Keyring({ store, secret, logger, apiKey: 'root' });
    vi.setSystemTime(Date.parse((await keyring.list())[0].createdAt) + 3_600_000);
    onTestFinished(() => void vi.useRealTimers());
    const team = await keyring.team('acme');
    const buildOf = async (name) => (await new Catalog(store).resolve({ name, tag: 'default' }, team.id)).build;
    return { home, store, keyring, team, buildOf };
  }

  async function openDatabase(home) {
    restoreDatabase(folder, home);
    const database = await Database.open({ home });
    onTestFinished(() => database.close());
    return database;
  }

  async function sandboxFor(database, purpose) {
    const query = { states: ['running'], ended: { from: 0 }, metadata: { purpose }, order: 'asc' };
    const { sandboxes } = await new SandboxIndex(database).list(query);
    expect(sandboxes).toHaveLength(1);
    return sandboxes[0];
  }

  test('a team keeps its quotas, its keys, its secret and its webhook', async () => {
    const { store, keyring, team } = await restoredTeam();
    expect(await fleetRecord(store)).toMatchObject({ format });
    expect(team).toMatchObject({
      quotas: { maxSandboxes: 20, maxMemoryMB: 8_192 },
      hostLogins: false,
      privateRegistries: true,
    });
    const stored = await getRecord(store, keys.apiKeys, KeysRecord);
    expect(stored.format).toBe(format);
    expect(await Promise.all(stored.keys.map(({ sha256 }) => keyring.callerOfKeyId(sha256, team.id)))).toEqual([
      { key: 'acme-key', team, readOnly: false, isRoot: false },
      { key: 'acme-reader', team, readOnly: true, isRoot: false },
    ]);

    const secrets = new TeamSecrets(store, secret);
    expect(await secrets.list(team.id)).toMatchObject([{ name: 'model', metadata: { purpose: 'sample' } }]);
    expect((await secrets.values(team.id))('model')).toBe(SEALED.secret);

    const webhooks = await new Webhooks(store, secret).list(team.id);
    expect(webhooks).toMatchObject([{ name: 'ends', events: ['sandbox.lifecycle.killed'] }]);
    expect(secret.decrypt(webhooks[0].sealedSecret, z.string())).toBe(SEALED.signature);
  });

  test("snapshots keep their drives, their volume and their extension's parameters", async () => {
    const { store, buildOf } = await restoredTeam();
    const manifest = await storedManifest(store, (await buildOf('written')).snapshot.id);
    const template = await storedManifest(store, (await buildOf('with-drives')).snapshot.id);
    const [data, work] = drivesOf(template);
    expect(drivesOf(manifest)).toMatchObject([
      { mountPath: '/mnt/data', readOnly: true, layers: data.layers.map(({ id }) => ({ id })) },
      { mountPath: '/work', readOnly: false, layers: { length: work.layers.length + 1 } },
    ]);
    expect(manifest.memory.volumes).toMatchObject([{ path: '/shared' }]);
    for (const { id } of layersOf(manifest)) expect(await store.size(keys.layer(id))).toBeDefined();
    expect(secret.decrypt((await buildOf('hooked')).sealedParams, ExtensionParams)).toEqual({ token: SEALED.params });
  });

  test('exports and a cache mount open', async () => {
    const { store, buildOf } = await restoredTeam();
    const exports = await new Exports(store).list(DEFAULT_TEAM_ID);
    expect(exports.map(({ state }) => state)).toEqual(['finished', 'failed', 'cancelled']);
    expect(await store.size(keys.archive(exports[0].id, exports[0].archive.id))).toBeDefined();

    const [mount] = await Array.fromAsync(store.list('cache/mounts/'));
    const { id: savedBy } = await buildOf('with-drives');
    expect(await new CacheMounts(store).find(basename(mount, '.json'))).toMatchObject({ savedBy });
  });

  test('the volume server reads what a guest wrote, and writes beside it', async () => {
    const { home, store, team } = await restoredTeam();
    const { volumes } = await new VolumeRecords(store).read(team.id);
    expect(volumes).toMatchObject([{ name: 'shared', sizeMB: 16 }]);
    const [{ id }] = volumes;

    restoreVolumes(folder, home);
    const servers = new VolumeServers();
    onTestFinished(() => servers.stop());
    const [host] = await servers.start(1, homeVolumesDir(home));
    expect(await download(host, id, '/notes/hello')).toBe('hello\n');
    expect(await host.folders.usage(id)).toMatchObject({ usedBytes: servers.measure(id), limitBytes: 16 * MIB });
    await upload(host, id, '/notes/later', 'later');
    expect(await download(host, id, '/notes/later')).toBe('later');
  });

  test("a sandbox's steps and checkpoints open, from its record and from a page", async () => {
    const { home, store } = await restoredTeam();
    const { id } = (await sandboxFor(await openDatabase(home), 'recovered')).facts;
    const records = new SandboxRecords(store);
    const record = await records.get(id);
    expect(record).toMatchObject({ stepCount: 3, steps: [{ number: 3 }], newest: { step: 3 } });
    const steps = await records.steps(id, record, 1, 3);
    expect(steps).toMatchObject([
      { command: 'seq 2500', exitCode: 0, stdout: `${upTo(2500).join('\n')}\n` },
      { command: 'seq 2501', exitCode: 0, before: 1 },
      { command: 'exit 3', exitCode: 3, before: 2 },
    ]);
    expect(await records.failures(id, record, { from: 1, way: 1, count: 9 })).toEqual([steps[2]]);
    for (const snapshotId of [record.start, ...steps.map(({ checkpoint }) => checkpoint)]) {
      expect((await storedManifest(store, snapshotId)).memory.layers.length).toBeGreaterThan(0);
    }
  });

  test('a host knows its running sandbox, and the step that the store has yet to get', async () => {
    const { home, store, team } = await restoredTeam();
    const database = await openDatabase(home);
    const [{ id }, ended] = [(await sandboxFor(database, 'open')).facts, await sandboxFor(database, 'plain')];
    const ledger = await Ledger.open(join(home, 'host/ledger'), logger);
    const { machine } = ledger.get(id);
    expect(machine).toMatchObject({ teamId: team.id, volumes: [{ path: '/shared' }] });
    expect(drivesOf(machine).map(({ mountPath }) => mountPath)).toEqual(['/mnt/data', '/work']);
    expect(ledger.hasEnded(ended.facts.id)).toBe(true);

    const records = new SandboxRecords(store);
    expect((await records.get(id)).steps).toEqual([]);
    await (await Recorder.open(join(home, 'host/records'), records, logger)).flushAll();
    expect((await records.get(id)).steps).toMatchObject([{ command: 'cat /shared/notes/hello', exitCode: 0 }]);
  });

  test('the database migrates, and has its sandboxes, usage, events, deliveries and audit log', async () => {
    const { home, store, team } = await restoredTeam();
    const [database, teamId] = [await openDatabase(home), team.id];
    await bindFleet(database, secret, (await fleetRecord(store)).namespace);
    expect(await sandboxFor(database, 'open')).toMatchObject({ facts: { teamId }, status: { state: 'running' } });
    const plain = await sandboxFor(database, 'plain');
    expect(plain).toMatchObject({ facts: { teamId }, endedAt: expect.any(Number) });

    const usage = await sumUsage(database, { by: 'key', teamId, since: 0, until: Date.now() });
    expect(usage).toMatchObject([{ group: 'acme-key', ended: { killed: 4 } }]);
    // The sandbox that was still open has run for most of that hour.
    expect(usage[0].sandboxHours).toBeGreaterThan(0.5);
    expect(await new StoredObjects(database).total(teamId)).toBeGreaterThan(MIB);

    const events = await listEvents(database, {
      teamId,
      sandboxId: plain.facts.id,
      orderAsc: true,
      offset: 0,
      limit: 9,
    });
    expect(events.map(({ type }) => type)).toEqual(['sandbox.lifecycle.created', 'sandbox.lifecycle.killed']);
    const [webhook] = await new Webhooks(store, secret).list(teamId);
    const { deliveries } = await listDeliveries(database, webhook.id, { orderAsc: true, limit: 1 });
    expect(deliveries).toMatchObject([{ eventId: events[1].id, attempts: [{ status: 'success' }] }]);

    const { entries } = await listAuditEntries(database, { limit: 99 });
    expect(entries).toContainEqual(expect.objectContaining({ action: 'POST /admin/teams', subject: 'acme' }));
    expect(entries).toContainEqual(
      expect.objectContaining({ key: 'acme-key', action: 'POST /secrets', subject: 'model' }),
    );
  });
});

test.for(upTo(GREETING.readUInt32BE(4)))('the host speaks with an agent of protocol %i', async (version) => {
  const conversation = JSON.parse(readFileSync(join(FORMATS, `agent-${version}.json`), 'utf8'));
  const results = JSON.parse(JSON.stringify(await playConversation(conversation)));
  expect(results).toMatchObject({ ...conversation.results, content: 'hello', output: { stdout: 'out\n' } });
});

test.for([
  { command: 'serve', record: 'host/identity.json' },
  { command: 'api', record: 'store/fleet.json' },
])('aenv $command refuses a newer $record, and changes nothing', async ({ command, record }) => {
  const home = await temporaryHome();
  restoreRecords(join(FORMATS, String(NEWEST_FORMAT)), home);
  writeFileSync(join(home, record), JSON.stringify({ format: NEWEST_FORMAT + 1 }));
  const state = () =>
    globSync('**', { cwd: home })
      .sort()
      .map((name) => [name, statSync(join(home, name)).mtimeMs]);
  const before = state();
  const env = {
    AENV_CONFIG: '/dev/null',
    AENV_HOME: home,
    AENV_STORE: join(home, 'store'),
    AENV_PORT: String(await freePort()),
    AENV_API_KEY: `e2b_${'0'.repeat(40)}`,
    AENV_CLUSTER_SECRET: SAMPLE_SECRET,
    TEMPORAL_ADDRESS: `127.0.0.1:${await freePort()}`,
  };
  const { exitCode, stderr } = await execa(process.execPath, [AENV, command], { env, reject: false });
  expect([exitCode, stderr]).toEqual([1, expect.stringMatching(/aenv: .* was written by a newer aenv; run that/)]);
  expect(state()).toEqual(before);
});
