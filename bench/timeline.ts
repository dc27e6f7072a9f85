// What the record and checkpoints add to a step.
import { Sandbox } from 'e2b';
import { TestFleet } from '../test/support/fleet.ts';
import { startDistantStore } from './distant-store.ts';
import { AS_SHIPPED, echo, HOUR_MS, NO_POOL, withServers } from './rig.ts';
import { interleave, stopwatch } from './timing.ts';

const STEPS = 1_000;
const SPAN = 50;
const CHECKPOINTS = { metadata: { 'aenv.checkpoints': 'true' } };

const create = (options) => Sandbox.create({ timeoutMs: HOUR_MS, ...options });

async function withDistantStore(use) {
  const fleet = await TestFleet.start({ apiServers: 1, hosts: 0, settings: { ...AS_SHIPPED, ...NO_POOL } });
  const store = await startDistantStore(fleet.s3);
  try {
    await fleet.addHost({ AENV_S3_ENDPOINT: store.url });
    return await use(store);
  } finally {
    store.server.close().closeAllConnections();
    await fleet.destroy();
  }
}

export const TIMELINE_ROWS = [
  {
    name: 'step-record',
    atMost: 1.05,
    ownServers: true,
    run: (_rig, rounds = 60) =>
      withServers([{}, { settings: { AENV_RECORD_STEPS: 'false' } }], async (servers) => {
        const sandboxes = await Promise.all(servers.map(({ options }) => create(options)));
        return interleave({ rounds }, ...sandboxes.map((sandbox) => (time) => time(() => echo(sandbox))));
      }),
  },
  {
    name: 'checkpoint',
    atMost: 1.75,
    ownServers: true,
    run: (_rig, rounds = 30) =>
      withDistantStore(async () => {
        const write = (sandbox) => (time) =>
          time(() => sandbox.commands.run('head -c 1000000 /dev/urandom > $(mktemp -p .)'));
        return interleave({ rounds }, write(await create(CHECKPOINTS)), write(await create()));
      }),
  },
  {
    name: 'checkpoint-growth',
    atMost: 1.2,
    ownServers: true,
    run: () =>
      withDistantStore(async (store) => {
        async function stepsOf(sandbox, count) {
          const steps = [];
          while (steps.length < count) {
            const before = store.written;
            const { milliseconds } = await stopwatch(() =>
              sandbox.files.write(`file-${steps.length}`, 'x'.repeat(10_000)),
            );
            steps.push({ milliseconds, kib: (store.written - before) / 1024 });
          }
          await sandbox.kill();
          return steps;
        }
        // The servers' code is still being compiled in these.
        await stepsOf(await create(CHECKPOINTS), SPAN);
        const steps = await stepsOf(await create(CHECKPOINTS), STEPS);
        const [ours, baseline] = [steps.slice(-SPAN), steps.slice(0, SPAN)];
        const times = (span) => span.map(({ milliseconds }) => milliseconds);
        // A sum, since a merge now and then is what a median would hide.
        const total = (span) => span.reduce((sum, { kib }) => sum + kib, 0);
        const spans = Array.from({ length: STEPS / SPAN }, (_, at) => total(steps.slice(at * SPAN, (at + 1) * SPAN)));
        const note = `MiB for each ${SPAN} steps: ${spans.map((kib) => Math.round(kib / 1024)).join(', ')}`;
        return [
          { ours: times(ours), baseline: times(baseline) },
          { name: 'checkpoint-bytes', unit: 'KiB', ours: [total(ours)], baseline: [total(baseline)], note },
        ];
      }),
  },
];
