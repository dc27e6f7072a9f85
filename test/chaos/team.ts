// The clients are one team, with quotas that it never reaches, a secret and a webhook.
import { startReceiver } from '../support/receiver.ts';
import { addTeam } from '../support/teams.ts';
import { Violation } from './model.ts';

export const TEAM_NAME = 'chaos';
export const RECEIVER = '127.0.0.2';
export const RULES = { 'model.test': [{ transform: { headers: { authorization: '${e2b.secrets.model}' } } }] };

const QUOTAS = { maxSandboxes: 100, maxBuilds: 50, maxStoredBytes: 2 ** 40 };
const EVENTS = ['sandbox.lifecycle.created', 'sandbox.lifecycle.killed'];

export async function startTeam(apiServer) {
  const team = await addTeam(apiServer, TEAM_NAME, { quotas: QUOTAS });
  const receiver = await startReceiver({ address: RECEIVER });
  await team.api('POST', '/secrets', { name: 'model', value: 'first' });
  await team.api('POST', '/events/webhooks', {
    name: 'all',
    url: receiver.url,
    events: EVENTS,
    signatureSecret: team.key,
  });
  return { ...team, receiver, secretVersion: 1 };
}

/** No version that was answered is lost. */
export async function rotateSecret({ rig, checker }) {
  const known = rig.team.secretVersion;
  const { value } = await checker.attempt('rotate the secret', () =>
    rig.call('POST', '/secrets/model', { value: `v${rig.serial++}` }),
  );
  if (value?.currentVersion <= known)
    throw new Violation(`The secret had version ${known}, and now has ${value.currentVersion}.`);
  rig.team.secretVersion = Math.max(rig.team.secretVersion, value?.currentVersion ?? 0);
}

/** For when every sandbox has ended and all else is deleted. */
export async function checkAndRemoveTeam({ rig, model, checker }) {
  const { receiver } = rig.team;
  const distinct = () => [...new Map(receiver.requests.map(({ event }) => [event.id, event])).values()];
  for (const id of model.sandboxes.keys()) {
    const types = () => distinct().flatMap(({ sandbox_id, type }) => (sandbox_id === id ? type : []));
    await checker.until(`The delivery of the start and the end of ${id}`, () =>
      EVENTS.every((type) => types().includes(type)),
    );
    if (types().length > EVENTS.length) throw new Violation(`${id} has the events ${types().join(', ')}.`);
  }
  await checker.until('The end of every reservation', async () => {
    const { use } = (await rig.get('/admin/teams')).find(({ name }) => name === TEAM_NAME);
    return use.sandboxes + use.cpus + use.memoryMB === 0;
  });
  await checker.until('The end of every run in the usage', async () => {
    const [row] = (await rig.get(`/usage?since=${new Date().toISOString()}`)).rows;
    return row.runs === 0;
  });
  await checker.until('A count of each end in the usage', async () => {
    const [{ ended }] = (await rig.get('/usage')).rows;
    const delivered = distinct().filter(({ type }) => type === EVENTS[1]);
    return Object.values(ended).reduce((sum, count) => sum + count, 0) === delivered.length;
  });
  await checker.until("The team's removal", () => rig.call('DELETE', `/admin/teams/${TEAM_NAME}`).then(() => true));
}
