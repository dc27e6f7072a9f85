// What a team with every feature on pays, beside a server that has no team.
import { Sandbox } from 'e2b';
import { startReceiver } from '../test/support/receiver.ts';
import { times } from '../test/support/size.ts';
import { addTeam } from '../test/support/teams.ts';
import { HOUR_MS, withServers } from './rig.ts';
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
        const withRule = create({ ...options, network: { rules: RULES } });
        const rows = [
          { name: 'teams-create', ...(await interleave({ rounds }, create(options), create(plain.options))) },
          { name: 'teams-create-rule', ...(await interleave({ rounds }, withRule, create(plain.options))) },
          { name: 'teams-read', ...(await interleave({ rounds }, await reads(options), await reads(plain.options))) },
        ];
        if (receiver.requests.length === 0) throw new Error('the webhook got no event');
        return rows;
      } finally {
        receiver.stop();
      }
    }),
};
