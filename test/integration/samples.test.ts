// What releases have left with their users, opened by today's code. `npm run record` makes the samples.
import { cpSync, globSync, readFileSync, statSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { historyFromJSON } from '@temporalio/common/lib/proto-utils';
import { DefaultLogger, Runtime, Worker } from '@temporalio/worker';
import { execa } from 'execa';
import { pino } from 'pino';
import { beforeAll, describe, expect, test } from 'vitest';
import { VERSION } from '../../config/version.ts';
import { layersOf, Manifest } from '../../domain/manifest.ts';
import { FORMAT, NEWEST_FORMAT } from '../../domain/record.ts';
import { ClusterSecret } from '../../domain/secrets.ts';
import { GREETING } from '../../host/agent/frames.ts';
import { Ledger } from '../../host/sandboxes/ledger.ts';
import { LocalSnapshots } from '../../host/snapshots/local.ts';
import { readVmmRecord } from '../../host/vmm/folder.ts';
import { BuildLogs } from '../../store/build-logs.ts';
import { Builds } from '../../store/builds.ts';
import { Catalog } from '../../store/catalog.ts';
import { DirectoryStore } from '../../store/directory-store.ts';
import { readLastStart } from '../../store/home.ts';
import { joinFleet } from '../../store/fleet.ts';
import { storedHosts } from '../../store/hosts.ts';
import { keys } from '../../store/keys.ts';
import { getRecord } from '../../store/records.ts';
import { workflowBundle } from '../../temporal/bundle.ts';
import * as workflows from '../../workflows/index.ts';
import { playConversation } from '../samples/agent.ts';
import { FORMATS, restoreRecords, SAMPLE_DISK, SAMPLE_SECRET } from '../samples/formats.ts';
import { readHistories, startOf } from '../samples/histories.ts';
import { killServer, startBlocks, temporaryHome, textAt } from '../support/blocks.ts';
import { AENV, freePort } from '../support/server.ts';
import { setupOptions } from '../support/toolchain.ts';

const storedManifest = (store, id) => getRecord(store, keys.manifest(id), Manifest);
const upTo = (last) => Array.from({ length: last }, (_, index) => index + 1);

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

describe.for(upTo(FORMAT))('format %i', (format) => {
  const folder = join(FORMATS, String(format));
  const secret = new ClusterSecret(SAMPLE_SECRET);

  async function restored() {
    const home = await temporaryHome();
    restoreRecords(folder, home);
    return { home, store: new DirectoryStore(join(home, 'store')) };
  }

  test("the store's fleet, templates, snapshots and builds open", async () => {
    const { store } = await restored();
    await joinFleet(store, secret);
    expect(await storedHosts(store)).toMatchObject([{ name: expect.stringMatching(/^sample-/) }]);

    const catalog = new Catalog(store);
    const namesOf = async (kind) => (await catalog.list(kind, { limit: 9 })).templates.map(({ name }) => name).sort();
    expect([await namesOf('built'), await namesOf('snapshots')]).toEqual([['base', 'sample'], ['saved']]);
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
    const { home, store } = await restored();
    expect(await readLastStart(home)).toMatchObject({ port: expect.any(Number) });
    const ledger = await Ledger.open(join(home, 'host/ledger'), pino({ level: 'silent' }));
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
  restoreRecords(join(FORMATS, String(FORMAT)), home);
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
