// One of everything that a team can own. A feature that keeps state adds its own here.
import { randomUUID } from 'node:crypto';
import { Sandbox, Volume } from 'e2b';
import { expect } from 'vitest';
import { randomId } from '../../../domain/ids.ts';
import { DEFAULT_TEAM_ID } from '../../../domain/teams.ts';
import { eventually } from '../../support/server.ts';
import { seedDrives } from '../harness/drives.ts';

/** Nothing listens there. */
export const RECEIVER = '127.0.0.2';
export const TAG = 'default';

export const freshName = () => `name-${randomId().slice(0, 12)}`;
export const freshHash = () => (randomUUID() + randomUUID()).replaceAll('-', '');

async function ok(team, method, path, body) {
  const answer = await team.api(method, path, body);
  expect(answer.status, `${method} ${path}: ${answer.body?.message}`).toBeLessThan(300);
  return answer.body;
}

const create = (team) =>
  Sandbox.create({ ...team.options, timeoutMs: 3_600_000, metadata: { 'aenv.checkpoints': 'true' } });

/** Each makes one thing, and gives the texts that name it. The first is what its routes take. */
export const KINDS = {
  async sandbox(team) {
    const sandbox = await create(team);
    await sandbox.files.write('/file', 'text');
    await sandbox.getMetrics();
    return { id: sandbox.sandboxId, checkpoint: `${sandbox.sandboxId}@1` };
  },

  async paused(team) {
    const sandbox = await create(team);
    await sandbox.pause();
    return { id: sandbox.sandboxId };
  },

  async ended(team) {
    const sandbox = await create(team);
    await sandbox.kill();
    return { id: sandbox.sandboxId };
  },

  async snapshot(team) {
    const [sandbox, name] = [await create(team), freshName()];
    const [named, unnamed] = [await sandbox.createSnapshot({ name }), await sandbox.createSnapshot()];
    await sandbox.kill();
    return { name, qualified: named.snapshotId, id: unnamed.snapshotId };
  },

  async template(team) {
    const [name, hash] = [freshName(), freshHash()];
    const { templateID: id, buildID } = await ok(team, 'POST', '/v3/templates', { name, cpuCount: 1, memoryMB: 256 });
    const { url } = await ok(team, 'GET', `/templates/${id}/files/${hash}`);
    expect((await fetch(url, { method: 'PUT', body: Buffer.alloc(1024) })).status).toBe(200);
    const steps = [{ type: 'RUN', label: 'RUN', argv: ['/bin/sh', '-c', 'true'] }];
    const build = `/templates/${id}/builds/${buildID}`;
    await ok(team, 'POST', `/v2${build}`, { stages: [{ from: { template: 'base' }, steps }] });
    await eventually(async () => (await ok(team, 'GET', `${build}/status`)).status === 'ready');
    return { id, name, qualified: `${team.name}/${name}`, buildId: buildID, hash };
  },

  async withDrives(team, server) {
    const name = freshName();
    const { templateId: id } = await seedDrives(server, name, {
      teamId: team.id === DEFAULT_TEAM_ID ? undefined : team.id,
    });
    return { id, name };
  },

  async waitingBuild(team) {
    const name = freshName();
    const { templateID: id, buildID } = await ok(team, 'POST', '/v3/templates', { name });
    return { id, name, buildId: buildID };
  },

  async import(team) {
    const { importID: id } = await ok(team, 'POST', '/imports', { images: [`${RECEIVER}:1/${freshName()}`] });
    // Its pull fails, which must not pass for another team's doing.
    await eventually(async () => (await ok(team, 'GET', `/imports/${id}`)).state === 'finished');
    return { id };
  },

  async export(team) {
    const { exportID: id } = await ok(team, 'POST', '/exports', {
      snapshotID: 'base',
      image: `${RECEIVER}:1/${freshName()}`,
    });
    await eventually(async () => (await ok(team, 'GET', `/exports/${id}`)).state === 'failed');
    return { id };
  },

  async secret(team) {
    const name = freshName();
    return { id: (await ok(team, 'POST', '/secrets', { name, value: 'value' })).secretID, name };
  },

  async volume(team) {
    const volume = await Volume.create(freshName(), team.options);
    await volume.writeFile('/file', 'text');
    return { id: volume.volumeId, name: volume.name };
  },

  async webhook(team) {
    const fields = {
      name: 'hook',
      url: `http://${RECEIVER}:1`,
      events: ['sandbox.lifecycle.killed'],
      signatureSecret: 'x'.repeat(32),
    };
    return { id: (await ok(team, 'POST', '/events/webhooks', fields)).id };
  },

  team: async ({ id, name }) => ({ id, name }),
};

/** The kind that a path's parameters name. A route that none of these matches fails the test. */
export const KIND_OF_PATH = [
  [/\/sandboxes\/\{/, 'sandbox'],
  [/^\/snapshots\//, 'snapshot'],
  [/^(\/v2)?\/templates\//, 'template'],
  [/^\/imports\//, 'import'],
  [/^\/exports\//, 'export'],
  [/^\/secrets\//, 'secret'],
  [/^\/volumes\//, 'volume'],
  [/^\/events\/webhooks\//, 'webhook'],
  [/^(\/unstable)?\/teams\//, 'team'],
];

/** All that the owner sees of its things, and that stays the same by itself. */
export async function viewsOf(team, { sandbox, paused, snapshot, template, waitingBuild, secret, webhook }) {
  const paths = [
    ...['/v2/sandboxes', '/templates', '/exports', '/secrets', '/volumes', '/events/webhooks'],
    ...[sandbox, paused].flatMap(({ id }) => [`/sandboxes/${id}/steps`, `/events/sandboxes/${id}`]),
    ...[template, waitingBuild].map(({ id }) => `/templates/${id}`),
    `/templates/${template.id}/tags`,
    `/templates/${snapshot.name}/tags`,
    `/secrets/${secret.id}`,
    `/events/webhooks/${webhook.id}`,
  ];
  return Object.fromEntries(await Promise.all(paths.map(async (path) => [path, await ok(team, 'GET', path)])));
}
