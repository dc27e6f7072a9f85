// What a team with every feature on pays, beside a server that has no team.
import { Sandbox } from 'e2b';
import { startReceiver } from '../test/support/receiver.ts';
import { times } from '../test/support/size.ts';
import { addTeam } from '../test/support/teams.ts';
import { echo, HOUR_MS, withServers } from './rig.ts';
import { interleave } from './timing.ts';

const RECEIVER = '127.0.0.2';
const READS = 100;
const QUOTAS = {
  maxSandboxes: 1_000,
  maxCpus: 1_000,
  maxMemoryMB: 2 ** 20,
  maxBuilds: 10,
  maxStoredBytes: 2 ** 40,
  maxTtlSeconds: 86_400,
  maxRequestsPerSecond: 100_000,
};
const RULES = { 'model.test': [{ transform: { headers: { authorization: '${e2b.secrets.model}' } } }] };
const KEPT = { timeoutMs: HOUR_MS, lifecycle: { onTimeout: 'pause' } };

const create = (options) => async (time) => (await time(() => Sandbox.create({ ...KEPT, ...options }))).kill();

const firstCommand = (options) => async (time) => {
  const sandbox = await time(() =>
    Sandbox.create({ ...KEPT, ...options }).then(async (made) => (await echo(made), made)),
  );
  await sandbox.kill();
};

async function reads(options) {
  const [{ sandboxId }] = await Promise.all(times(5, () => Sandbox.create({ ...KEPT, ...options })));
  return (time) =>
    time(async () => {
      for (let read = 0; read < READS; read += 2) {
        await Sandbox.getInfo(sandboxId, options);
        await Sandbox.list(options).nextItems();
      }
    });
}

export const TEAMS_ROW = {
  name: 'teams',
  atMost: 1.1,
  ownServers: true,
  run: (_rig, rounds = 40) =>
    withServers([{ settings: { AENV_WEBHOOK_ALLOWED_RANGES: `${RECEIVER}/32` } }, {}], async ([server, plain]) => {
      const receiver = await startReceiver({ address: RECEIVER });
      try {
        const { api, options } = await addTeam(server, 'team', { quotas: QUOTAS });
        await api('POST', '/secrets', { name: 'model', value: 'value' });
        const events = ['sandbox.lifecycle.created', 'sandbox.lifecycle.killed'];
        await api('POST', '/events/webhooks', {
          name: 'all',
          url: receiver.url,
          events,
          signatureSecret: options.apiKey,
        });
        const ruled = { ...options, network: { rules: RULES } };
        const compare = async (name, side, ours) => ({
          name,
          ...(await interleave({ rounds }, await side(ours), await side(plain.options))),
        });
        const rows = [
          await compare('teams-create', create, options),
          await compare('teams-create-rule', create, ruled),
          { ...(await compare('teams-command-rule', firstCommand, ruled)), atMost: undefined },
          await compare('teams-read', reads, options),
        ];
        if (receiver.requests.length === 0) throw new Error('the webhook got no event');
        return rows;
      } finally {
        receiver.stop();
      }
    }),
};
