// `npm run record`: drives a real server, and keeps what later releases must still understand. It replaces this
// release's histories. The samples of a format or of the agent's protocol are written once, and then left alone.
import { execFileSync } from 'node:child_process';
import { existsSync, mkdtempSync, readFileSync, rmSync, writeFileSync } from 'node:fs';
import { hostname, tmpdir } from 'node:os';
import { join } from 'node:path';
import { root } from '../../bin/lib/launch.js';
import { VERSION } from '../../config/version.ts';
import { AGENT_PORT } from '../../domain/guest.ts';
import { NEWEST_FORMAT } from '../../domain/record.ts';
import { GREETING } from '../../host/agent/frames.ts';
import * as workflows from '../../workflows/index.ts';
import { startExtension } from '../support/extension.ts';
import { busyboxLayer } from '../support/image-systems.ts';
import { image } from '../support/images.ts';
import { startReceiver } from '../support/receiver.ts';
import { startRegistry } from '../support/registry.ts';
import { eventually, TestServer } from '../support/server.ts';
import { setupOptions } from '../support/toolchain.ts';
import { recordConversation } from './agent.ts';
import { asJson, FORMATS, readHome, readRecords, SAMPLE_SECRET, SEALED, writeSample } from './formats.ts';
import { startOf, textOf, toJson, writeHistories } from './histories.ts';
import * as scenes from './scenes.ts';
import * as teamScenes from './team-scenes.ts';

function agentAddress({ home }, { sandboxId }) {
  const { machine } = JSON.parse(readFileSync(join(home, 'host/ledger/open', `${sandboxId}.json`), 'utf8'));
  const link = machine.slot.toString(16).padStart(6, '0');
  const { dst } = JSON.parse(execFileSync('ip', ['-json', 'route'])).find(({ dev }) => dev?.endsWith(link));
  return { host: dst, port: AGENT_PORT };
}

const fetchHistory = async ({ temporal }, ...ids) => toJson(await temporal.workflow.getHandle(...ids).fetchHistory());

async function fetchNamed(server, named) {
  const histories = {};
  for (const [name, ids] of Object.entries(named)) histories[name] = await fetchHistory(server, ...[ids].flat());
  return histories;
}

/** Those that the scenes named, and one of each type that they left out. */
async function fetchHistories(server, named) {
  const histories = await fetchNamed(server, named);
  for (const type of Object.keys(workflows)) {
    if (Object.values(histories).some((history) => startOf(history).workflowType.name === type)) continue;
    const query = `WorkflowType = '${type}' AND ExecutionStatus = 'Completed'`;
    const first = async () => (await server.temporal.workflow.list({ query })[Symbol.asyncIterator]().next()).value;
    const { workflowId, runId } = await eventually(first, 10_000).catch(() => {
      throw new Error(`No scene ran the workflow ${type}; add one to scenes.ts.`);
    });
    histories[type.replace(/[A-Z]/g, '-$&').toLowerCase()] = await fetchHistory(server, workflowId, runId);
  }
  return histories;
}

/** `plans` are records that the store has only while a build runs. */
async function performAsDefault(server, context) {
  const named = {};
  let conversation, plans;
  const building = scenes.builds(server, context, () => {
    plans = Object.entries(readRecords(server.home)).filter(([name]) => name.startsWith('store/build-plans/'));
  });
  const living = scenes.wholeLife(server, async (sandbox) => {
    await building;
    Object.assign(named, await scenes.collection(server));
    conversation = await recordConversation(agentAddress(server, sandbox));
  });
  Object.assign(named, ...(await Promise.all([building, living, scenes.longLife(server)])));
  Object.assign(named, await scenes.delivery(server), await scenes.exported(server));
  Object.assign(
    named,
    ...(await Promise.all([scenes.endings(server), scenes.fromImage(server), scenes.lostHost(server)])),
  );
  return { named, conversation, plans: Object.fromEntries(plans) };
}

const performAsTeam = async (server, team) => ({
  ...(await teamScenes.plainLife(team)),
  ...(await teamScenes.volumeAndDrives(team)),
  ...(await teamScenes.recovery(server, team)),
});

/** A host with hooks changes every sandbox's history, so the extension comes last. */
const performWithHooks = (server, team, extension) =>
  teamScenes.stillOpen(team, {
    async restart() {
      await server.stop();
      server.settings.AENV_CUSTOM_EXTENSION_URL = extension.url;
      await server.start();
    },
    meanwhile: () => teamScenes.hooks(server, team),
  });

async function perform(server, { team, context, extension }) {
  const [{ named, conversation, plans }, ofTeam] = await Promise.all([
    performAsDefault(server, context),
    performAsTeam(server, team),
  ]);
  const histories = await fetchHistories(server, { ...named, ...ofTeam });
  const last = await performWithHooks(server, team, extension);
  const stored = readHome(server.home);
  Object.assign(histories, await fetchNamed(server, last));
  return { stored: { ...stored, records: { ...plans, ...stored.records } }, conversation, histories };
}

function refusePrivateText(server, team, { stored: { records, database, volumes }, conversation, histories }) {
  const text = [
    JSON.stringify([records, conversation]),
    database,
    volumes,
    ...Object.values(histories).map(textOf),
  ].join();
  const secrets = [server.env.E2B_API_KEY, team.key, team.reader.key, SAMPLE_SECRET, ...Object.values(SEALED)];
  for (const word of [root, server.home, setupOptions.cacheDir, ...secrets]) {
    const at = text.indexOf(word);
    if (at >= 0) throw new Error(`The recording holds ${word}, so it is not kept: ${text.slice(at - 200, at + 200)}`);
  }
}

/** Between releases the version is still the last one's, whose histories must stay. */
function historiesFolder() {
  if (!readFileSync(join(root, 'CHANGELOG.md'), 'utf8').includes('## Unreleased')) return VERSION;
  return `${VERSION}+${execFileSync('git', ['rev-parse', '--short', 'HEAD'], { cwd: root, encoding: 'utf8' }).trim()}`;
}

async function keep({ stored, conversation, histories }) {
  const folder = historiesFolder();
  writeHistories(folder, histories);
  console.log(`Recorded ${Object.keys(histories).length} histories of ${folder}.`);

  const sample = join(FORMATS, String(NEWEST_FORMAT));
  if (!existsSync(join(sample, 'records.json'))) {
    await writeSample(sample, stored);
    console.log(`Recorded format ${NEWEST_FORMAT}.`);
  }
  const protocol = join(FORMATS, `agent-${GREETING.readUInt32BE(4)}.json`);
  if (!existsSync(protocol)) writeFileSync(protocol, asJson(conversation));
}

// A host's name, and with it every history, begins with the machine's.
if (hostname() !== 'sample') throw new Error('Run this with `npm run record`.');
const context = mkdtempSync(join(tmpdir(), 'aenv-context-'));
const registry = await startRegistry();
const [receiver, extension] = [await startReceiver({ address: scenes.RECEIVER }), await startExtension()];
let server;
try {
  writeFileSync(join(context, 'note.txt'), 'note');
  await registry.push('library/busybox:1', image([await busyboxLayer()]));
  server = await TestServer.start({
    AENV_REGISTRY_MIRROR: registry.host,
    AENV_CLUSTER_SECRET: SAMPLE_SECRET,
    AENV_WEBHOOK_ALLOWED_RANGES: `${scenes.RECEIVER}/32`,
  });
  const team = await teamScenes.newTeam(server, receiver.url);
  const recording = await perform(server, { team, context, extension });
  refusePrivateText(server, team, recording);
  await keep(recording);
} catch (error) {
  // At once, since a scene that is still under way crashes the process when the server goes.
  console.error(error);
  process.exitCode = 1;
} finally {
  await Promise.all([server?.destroy(), registry.stop(), receiver.stop(), extension.stop()]);
  rmSync(context, { recursive: true });
}
