// `npm run record`: drives a real server, and keeps what later releases must still understand. It replaces this
// release's histories. The samples of a format or of the agent's protocol are written once, and then left alone.
import { execFileSync } from 'node:child_process';
import { existsSync, mkdirSync, mkdtempSync, readFileSync, rmSync, writeFileSync } from 'node:fs';
import { hostname, tmpdir } from 'node:os';
import { join } from 'node:path';
import { root } from '../../bin/lib/launch.js';
import { VERSION } from '../../config/version.ts';
import { AGENT_PORT } from '../../domain/guest.ts';
import { FORMAT } from '../../domain/record.ts';
import { GREETING } from '../../host/agent/frames.ts';
import * as workflows from '../../workflows/index.ts';
import { busyboxLayer } from '../support/image-systems.ts';
import { image } from '../support/images.ts';
import { startRegistry } from '../support/registry.ts';
import { eventually, TestServer } from '../support/server.ts';
import { setupOptions } from '../support/toolchain.ts';
import { recordConversation } from './agent.ts';
import { FORMATS, readRecords, recordLayers, SAMPLE_SECRET } from './formats.ts';
import { startOf, textOf, toJson, writeHistories } from './histories.ts';
import * as scenes from './scenes.ts';

function agentAddress({ home }, { sandboxId }) {
  const { machine } = JSON.parse(readFileSync(join(home, 'host/ledger/open', `${sandboxId}.json`), 'utf8'));
  const link = machine.slot.toString(16).padStart(6, '0');
  const { dst } = JSON.parse(execFileSync('ip', ['-json', 'route'])).find(({ dev }) => dev?.endsWith(link));
  return { host: dst, port: AGENT_PORT };
}

/** Those that the scenes named, and one of each type that they left out. */
async function fetchHistories({ temporal }, named) {
  const fetch = async (...ids) => toJson(await temporal.workflow.getHandle(...ids).fetchHistory());
  const histories = {};
  for (const [name, ids] of Object.entries(named)) histories[name] = await fetch(...[ids].flat());
  for (const type of Object.keys(workflows)) {
    if (Object.values(histories).some((history) => startOf(history).workflowType.name === type)) continue;
    const query = `WorkflowType = '${type}' AND ExecutionStatus = 'Completed'`;
    const first = async () => (await temporal.workflow.list({ query })[Symbol.asyncIterator]().next()).value;
    const { workflowId, runId } = await eventually(first, 10_000).catch(() => {
      throw new Error(`No scene ran the workflow ${type}; add one to scenes.ts.`);
    });
    histories[type.replace(/[A-Z]/g, '-$&').toLowerCase()] = await fetch(workflowId, runId);
  }
  return histories;
}

async function perform(server, context) {
  const [records, named] = [{}, {}];
  let conversation;
  const keepRecords = () => Object.assign(records, readRecords(server.home));
  const building = scenes.builds(server, context, keepRecords);
  const living = scenes.wholeLife(server, async (sandbox) => {
    await building;
    Object.assign(named, await scenes.collection(server));
    keepRecords();
    conversation = await recordConversation(agentAddress(server, sandbox));
  });
  Object.assign(named, ...(await Promise.all([building, living, scenes.longLife(server)])));
  Object.assign(named, await scenes.delivery(server), await scenes.exported(server));
  Object.assign(
    named,
    ...(await Promise.all([scenes.endings(server), scenes.fromImage(server), scenes.lostHost(server)])),
  );
  return { records, conversation, histories: await fetchHistories(server, named) };
}

function refusePrivateText(server, { records, conversation, histories }) {
  const text = [JSON.stringify([records, conversation]), ...Object.values(histories).map(textOf)].join();
  for (const word of [root, server.home, setupOptions.cacheDir, server.env.E2B_API_KEY, SAMPLE_SECRET]) {
    const at = text.indexOf(word);
    if (at >= 0) throw new Error(`The recording holds ${word}, so it is not kept: ${text.slice(at - 200, at + 200)}`);
  }
}

/** Between releases the version is still the last one's, whose histories must stay. */
function historiesFolder() {
  if (!readFileSync(join(root, 'CHANGELOG.md'), 'utf8').includes('## Unreleased')) return VERSION;
  return `${VERSION}+${execFileSync('git', ['rev-parse', '--short', 'HEAD'], { cwd: root, encoding: 'utf8' }).trim()}`;
}

async function keep({ records, conversation, histories }) {
  const asJson = (value) => `${JSON.stringify(value, undefined, 2)}\n`;
  const folder = historiesFolder();
  writeHistories(folder, histories);
  console.log(`Recorded ${Object.keys(histories).length} histories of ${folder}.`);

  const formats = join(FORMATS, String(FORMAT));
  if (!existsSync(join(formats, 'records.json'))) {
    rmSync(formats, { recursive: true, force: true });
    mkdirSync(formats, { recursive: true });
    await recordLayers(formats);
    writeFileSync(join(formats, 'records.json'), asJson(Object.fromEntries(Object.entries(records).sort())));
    console.log(`Recorded format ${FORMAT}.`);
  }
  const protocol = join(FORMATS, `agent-${GREETING.readUInt32BE(4)}.json`);
  if (!existsSync(protocol)) writeFileSync(protocol, asJson(conversation));
}

// A host's name, and with it every history, begins with the machine's.
if (hostname() !== 'sample') throw new Error('Run this with `npm run record`.');
const context = mkdtempSync(join(tmpdir(), 'aenv-context-'));
const registry = await startRegistry();
let server;
try {
  writeFileSync(join(context, 'note.txt'), 'note');
  await registry.push('library/busybox:1', image([await busyboxLayer()]));
  server = await TestServer.start({
    AENV_REGISTRY_MIRROR: registry.host,
    AENV_CLUSTER_SECRET: SAMPLE_SECRET,
    AENV_WEBHOOK_ALLOWED_RANGES: `${scenes.RECEIVER}/32`,
  });
  const recording = await perform(server, context);
  refusePrivateText(server, recording);
  await keep(recording);
} finally {
  await Promise.all([server?.destroy(), registry.stop()]);
  rmSync(context, { recursive: true });
}
