// What the recorder does with a real server. Each scene gives the ids of the workflows whose histories are kept.
import { equal, rejects } from 'node:assert/strict';
import { Sandbox, Template, waitForFile } from 'e2b';
import {
  deliveryWorkflowId,
  exportWorkflowId,
  hostWorkflowId,
  importWorkflowId,
  sandboxWorkflowId,
  SHARED_QUEUE,
} from '../../domain/names.ts';
import { startReceiver } from '../support/receiver.ts';
import { eventually } from '../support/server.ts';
import { call, idOf, LONG, SMALL, untilDurable } from './calls.ts';

export const SAMPLE_ENV = { GREETING: 'hello' };
export const RECEIVER = '127.0.0.2';
/** Far more than fill a run. */
const MAX_UPDATES = 1_000;

const untilState = (sandbox, state) => eventually(async () => (await sandbox.getInfo()).state === state);

/** `whileBuilding` is called while the build's plan is in the store. `context` holds `note.txt`. */
export async function builds(server, context, whileBuilding) {
  const template = Template({ fileContextPath: context })
    .fromImage('busybox:1')
    .copy('note.txt', '/note.txt')
    .runCmd('echo built')
    .setStartCmd('touch /tmp/up; exec sleep 9999', waitForFile('/tmp/up'));
  const { buildId } = await Template.buildInBackground(template, 'sample', SMALL);
  whileBuilding();
  await eventually(() => server.temporal.workflow.getHandle(`build/${buildId}`).result(), 200_000);

  const failed = await Template.buildInBackground(Template().fromImage('busybox:1').runCmd('exit 3'), 'broken', SMALL);
  await rejects(server.temporal.workflow.getHandle(`build/${failed.buildId}`).result());
  return { 'build-succeeded': `build/${buildId}`, 'build-failed': `build/${failed.buildId}` };
}

/** `whileRunning` gets the sandbox once it has a durable snapshot, which is named `saved`. */
export async function wholeLife(server, whileRunning) {
  const sandbox = await Sandbox.create({ ...LONG, envs: SAMPLE_ENV, metadata: { purpose: 'sample' } });
  const [path, workflow] = [`/sandboxes/${sandbox.sandboxId}`, server.workflow(sandbox.sandboxId)];
  const { snapshotId } = await sandbox.createSnapshot({ name: 'saved' });
  await untilDurable(server, 'saved');
  await whileRunning(sandbox);

  await sandbox.setTimeout(LONG.timeoutMs);
  await call(server, 'POST', `${path}/refreshes`, { duration: 700 });
  await call(server, 'PUT', `${path}/network`, { allow_internet_access: false });
  await sandbox.pause();
  await sandbox.connect(LONG);
  const [fork] = await sandbox.fork();
  await fork.kill();
  await call(server, 'POST', `${path}/rollback`, { snapshotID: snapshotId });
  await workflow.executeUpdate('suspend', { args: [{ reason: 'it is idle' }] });
  await workflow.executeUpdate('wake', { args: [{}] });
  await workflow.signal('pause');
  await untilState(sandbox, 'paused');
  await workflow.signal('resume', 600);
  await untilState(sandbox, 'running');
  await sandbox.kill();
  return { 'sandbox-whole-life': idOf(sandbox), 'sandbox-forked': idOf(fork) };
}

export async function endings(server) {
  const expired = await Sandbox.create({ timeoutMs: 1_000 });
  equal((await server.workflow(expired.sandboxId).result()).reason, 'timeout');

  // Its workflow is still open when it is recorded, as those are that live through an upgrade.
  const paused = await Sandbox.create({ timeoutMs: 1_000, lifecycle: { onTimeout: 'pause' } });
  await untilState(paused, 'paused');

  const died = await Sandbox.create(LONG);
  process.kill(server.vmmOf(died.sandboxId), 'SIGKILL');
  await rejects(server.workflow(died.sandboxId).result());
  return { 'sandbox-expired': idOf(expired), 'sandbox-paused': idOf(paused), 'sandbox-died': idOf(died) };
}

export async function longLife(server) {
  const sandbox = await Sandbox.create(LONG);
  const workflow = server.workflow(sandbox.sandboxId);
  const { runId } = await workflow.describe();
  for (let count = 0; count < MAX_UPDATES && (await workflow.describe()).runId === runId; count++) {
    await sandbox.setTimeout(LONG.timeoutMs);
  }
  await sandbox.pause();
  await sandbox.kill();
  return { 'sandbox-full-run': [idOf(sandbox), runId], 'sandbox-continued': idOf(sandbox) };
}

export async function fromImage(server) {
  const { sandboxID } = await call(server, 'POST', '/sandboxes-cold', { image: 'busybox:1', ...SMALL });
  await Sandbox.kill(sandboxID);
  const { importID } = await call(server, 'POST', '/imports', { images: ['busybox:1', 'absent:1'], ...SMALL });
  await server.temporal.workflow.getHandle(importWorkflowId(importID)).result();
  return { 'sandbox-from-image': sandboxWorkflowId(sandboxID), 'import-images': importWorkflowId(importID) };
}

export async function exported(server) {
  const sandbox = await Sandbox.create('sample', LONG);
  const { snapshotId: snapshotID } = await sandbox.createSnapshot();
  await sandbox.kill();
  const start = async (body) => (await call(server, 'POST', '/exports', { snapshotID, ...body })).exportID;
  const ended = (id) => server.temporal.workflow.getHandle(exportWorkflowId(id)).result();
  const [finished, failed] = [
    await start({ image: 'sample', archive: true }),
    await start({ image: `${RECEIVER}:1/sample` }),
  ];
  // Large, or it could finish first.
  const cancelled = await start({ snapshotID: 'base', image: 'cancelled', archive: true });
  await call(server, 'DELETE', `/exports/${cancelled}`);
  await Promise.all([ended(finished), rejects(ended(failed)), rejects(ended(cancelled))]);
  const ids = Object.entries({ finished, failed, cancelled });
  return Object.fromEntries(ids.map(([name, id]) => [`export-${name}`, exportWorkflowId(id)]));
}

export async function lostHost(server) {
  const workflowId = hostWorkflowId('gone');
  const args = [{ host: 'gone', lostAfterSeconds: 3 }];
  await server.temporal.workflow.execute('watchOverHost', { workflowId, taskQueue: SHARED_QUEUE, args });
  return { 'host-lost': workflowId, 'host-present': hostWorkflowId((await server.node()).id) };
}

export async function collection(server) {
  const workflowId = 'gc/sample';
  const args = [{ graceSeconds: 3_600 }];
  await server.temporal.workflow.execute('collectGarbage', { workflowId, taskQueue: SHARED_QUEUE, args });
  return { collection: workflowId };
}

/** The receiver refuses the first attempt. */
export async function delivery(server) {
  const receiver = await startReceiver({ address: RECEIVER });
  receiver.respond = (res) => res.writeHead(receiver.requests.length > 1 ? 200 : 503).end();
  const webhook = {
    name: 'sample',
    url: receiver.url,
    events: ['sandbox.lifecycle.killed'],
    signatureSecret: 'sample',
  };
  const { id } = await call(server, 'POST', '/events/webhooks', webhook);
  await (await Sandbox.create({ metadata: { purpose: 'sample' } })).kill();
  const workflowId = deliveryWorkflowId(id, (await eventually(() => receiver.requests[0])).event.id);
  await server.temporal.workflow.getHandle(workflowId).result().finally(receiver.stop);
  await call(server, 'DELETE', `/events/webhooks/${id}`);
  return { 'deliver-event': workflowId };
}
