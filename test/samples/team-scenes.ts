// The scenes of a team other than `default`. What they leave behind is in the sample of the format.
import { equal, rejects } from 'node:assert/strict';
import { Sandbox } from 'e2b';
import { buildWithDrives, smallImage } from '../support/drives.ts';
import { eventually, output } from '../support/server.ts';
import { addKey, addTeam } from '../support/teams.ts';
import { call, idOf, LONG, SMALL, untilDurable } from './calls.ts';
import { SEALED } from './formats.ts';

const WITH_VOLUME = { ...LONG, volumeMounts: { '/shared': 'shared' } };

/** With all that a team can have beside sandboxes. `reader` is its read-only key. */
export async function newTeam(server, webhookUrl) {
  const quotas = { maxSandboxes: 20, maxMemoryMB: 8_192 };
  const team = await addTeam(server, 'acme', { quotas, privateRegistries: true });
  const reader = await addKey(server, 'acme-reader', { team: 'acme', readOnly: true });
  await call(team, 'POST', '/secrets', { name: 'model', value: SEALED.secret, metadata: { purpose: 'sample' } });
  await call(team, 'POST', '/volumes', { name: 'shared', sizeMB: 16 });
  const events = ['sandbox.lifecycle.killed'];
  await call(team, 'POST', '/events/webhooks', {
    name: 'ends',
    url: webhookUrl,
    events,
    signatureSecret: SEALED.signature,
  });
  return { ...team, reader };
}

export async function plainLife(team) {
  const sandbox = await Sandbox.create({ ...LONG, ...team.options, metadata: { purpose: 'plain' } });
  await sandbox.kill();
  return { 'sandbox-of-team': idOf(sandbox) };
}

/** Builds `with-drives`, with a cache mount, and leaves the snapshot `written` and a file in the volume. */
export async function volumeAndDrives(team) {
  const cache = {
    type: 'cache',
    id: 'cache',
    target: '/cache',
    readOnly: false,
    source: '.',
    mode: 0o755,
    uid: 0,
    gid: 0,
  };
  const step = { type: 'RUN', label: 'RUN', argv: ['/bin/sh', '-c', 'echo kept > /cache/note'], mounts: [cache] };
  const drives = [
    { driveID: 'data', image: smallImage() },
    { driveID: 'work', source: { image: 'scratch' }, mountPath: '/work', readOnly: false, diskSizeMB: 1_024 },
  ];
  const plan = { stages: [{ from: { image: 'busybox:1' }, steps: [step] }], drives, size: SMALL };
  const { status, reason, buildID } = await buildWithDrives(team, 'with-drives', plan);
  equal(status, 'ready', reason?.message);

  const sandbox = await Sandbox.create('with-drives', { ...WITH_VOLUME, ...team.options });
  await output(sandbox, 'mkdir /shared/notes && cp /mnt/data/hello /shared/notes/ && cp /mnt/data/hello /work/');
  await sandbox.createSnapshot({ name: 'written' });
  await untilDurable(team, 'written');
  await sandbox.pause();
  await sandbox.connect(LONG);
  await sandbox.kill();
  return { 'build-with-drives': `build/${buildID}`, 'sandbox-volume-and-drives': idOf(sandbox) };
}

/** Its first two steps have enough output to fill a page of old steps. */
export async function recovery(server, team) {
  const metadata = { purpose: 'recovered', 'aenv.checkpoints': 'true', 'aenv.recordOutput': 'true' };
  const sandbox = await Sandbox.create({ ...LONG, ...team.options, metadata });
  for (const command of ['seq 2500', 'seq 2501']) await output(sandbox, command, { timeoutMs: 0 });
  process.kill(server.vmmOf(sandbox.sandboxId), 'SIGKILL');
  const events = async () => (await call(team, 'GET', `/sandboxes/${sandbox.sandboxId}/events`)).events;
  await eventually(async () => (await events()).some(({ type }) => type === 'recover'));
  await eventually(() => sandbox.isRunning().catch(() => false));
  await rejects(output(sandbox, 'exit 3', { timeoutMs: 0 }), { exitCode: 3 });
  await sandbox.kill();
  return { 'sandbox-recovered': idOf(sandbox) };
}

/**
 * One with a volume and drives, which runs through `restart` and `meanwhile`, and still does when it is recorded. For
 * some seconds after the return, only its host knows of its one step.
 */
export async function stillOpen(team, { restart, meanwhile }) {
  const sandbox = await Sandbox.create('with-drives', {
    ...WITH_VOLUME,
    ...team.options,
    metadata: { purpose: 'open' },
  });
  await restart();
  await eventually(() => sandbox.isRunning().catch(() => false));
  const named = await meanwhile();
  equal(await output(sandbox, 'cat /shared/notes/hello'), 'hello');
  return { ...named, 'sandbox-open': idOf(sandbox) };
}

/** For a host with an extension. It leaves the snapshot `hooked`, which has the patched parameters. */
export async function hooks(server, team) {
  const body = { templateID: 'base', timeout: 600, customExtensionParams: { token: 'first' } };
  const sandbox = await Sandbox.connect((await call(team, 'POST', '/sandboxes', body)).sandboxID, team.options);
  await call(team, 'PATCH', `/sandboxes/${sandbox.sandboxId}/custom-extension-params`, { token: SEALED.params });
  await sandbox.createSnapshot({ name: 'hooked' });
  await untilDurable(team, 'hooked');
  await sandbox.pause();
  await sandbox.connect(LONG);
  await sandbox.kill();
  await server.workflow(sandbox.sandboxId).result();
  return { 'sandbox-with-hooks': idOf(sandbox) };
}
