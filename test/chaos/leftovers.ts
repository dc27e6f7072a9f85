// The end of a run: all that was made is checked once more and deleted, and then nothing may be left of it.
import { globSync } from 'node:fs';
import { join } from 'node:path';
import { paginateListObjectsV2 } from '@aws-sdk/client-s3';
import { Sandbox } from 'e2b';
import { leftBy } from '../support/leftovers.ts';
import { S3_BUCKET } from '../support/s3.ts';
import { createFrom, kill } from './calls.ts';
import { deleteExports } from './exports.ts';
import { createFromName } from './names.ts';
import { checkAndRemoveTeam } from './team.ts';
import { checkAndDeleteVolume } from './volume.ts';

/** The collector's memory, and the record of how `base` starts. */
const KEPT_KEYS = /^store\/(gc|cache\/starts)\//;
const HOST_FILES = ['scratch/*', 'records/*', 'layers/*', 'layers/.*', 'snapshots/*', 'snapshots/.*'];

export async function storedKeys({ fleet }) {
  const found = [];
  for await (const { Contents = [] } of paginateListObjectsV2(
    { client: fleet.s3.client },
    { Bucket: S3_BUCKET, Prefix: 'store/' },
  )) {
    found.push(...Contents.map(({ Key }) => Key).filter((key) => !KEPT_KEYS.test(key)));
  }
  return found;
}

async function openWorkflows({ fleet, hosts }) {
  const ids = [];
  for await (const each of fleet.temporal.workflow.list({ query: "ExecutionStatus = 'Running'" })) {
    const isStanding = each.type === 'collectGarbage' || hosts.some(({ name }) => each.workflowId === `host/${name}`);
    if (!isStanding) ids.push(each.workflowId);
  }
  return ids;
}

async function checkAndDeleteAll(client) {
  const { rig, model, checker, random } = client;
  for (const snapshot of model.snapshots.filter((each) => !model.mayBeLost(each))) {
    await checker.until(`A start from ${snapshot.id}`, async () => (await createFrom(client, snapshot)).born[0]);
  }
  for (const name of model.names.filter((each) => model.versionsOf(each).isSafe)) await createFromName(client, name);
  const finish = async (sandbox) => {
    if (sandbox.state === 'expiring')
      await checker.until(`The expiry of ${sandbox.id}`, () => checker.hasEnded(sandbox));
    if (sandbox.state !== 'ended' && (await checker.settle(sandbox))) await kill(client, sandbox);
    await checker.checkMachines(sandbox);
  };
  await Promise.all([...model.sandboxes.values()].map(finish));

  await checker.until('The end of all that no client was told of', async () => {
    const options = rig.sdkOptions(random);
    const listed = await Sandbox.list(options).nextItems();
    for (const { sandboxId } of listed) {
      if (model.sandboxes.has(sandboxId)) await checker.expectGone(sandboxId);
      await Sandbox.kill(sandboxId, options);
    }
    const snapshots = await rig.get('/snapshots');
    const templates = (await rig.get('/templates')).filter(({ aliases }) => !aliases.includes('base'));
    for (const { snapshotID } of snapshots) await Sandbox.deleteSnapshot(snapshotID, options);
    for (const { templateID } of templates) await rig.call('DELETE', `/templates/${templateID}`);
    return listed.length + snapshots.length + templates.length === 0;
  });
}

/** `atStart` has the store's keys from before the first operation. */
export async function checkLeftovers(client, atStart) {
  const { rig, checker } = client;
  const untilNone = (what, find) =>
    checker.until(`The end of ${what}`, async () => {
      const left = await find();
      if (left.length > 0) throw new Error(`${left.length} are left, such as ${left.slice(0, 8).join(', ')}`);
      return true;
    });
  await checkAndDeleteAll(client);
  await deleteExports(client);
  await checkAndDeleteVolume(client);
  await checkAndRemoveTeam(client);
  await untilNone('the open workflows', () => openWorkflows(rig));
  // A host that has replaced a lost one had no record at the start.
  const expected = [...atStart, 'store/api-keys.json', ...rig.hosts.map(({ name }) => `store/hosts/${name}.json`)];
  await untilNone('the stored objects', async () => (await storedKeys(rig)).filter((key) => !expected.includes(key)));

  const isOfBase = (path) => atStart.some((key) => key.includes(path.split('/').at(-1).split('.')[0] || path));
  await untilNone("the hosts' files", () =>
    rig.hosts
      .flatMap(({ home }) => globSync(HOST_FILES.map((pattern) => join(home, 'host', pattern))))
      .filter((path) => !isOfBase(path)),
  );
  await Promise.all(rig.hosts.map((host) => host.stop('SIGTERM')));
  await untilNone('all that the workers ran', () => rig.hosts.flatMap(leftBy));
}
