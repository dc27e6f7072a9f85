// What the record and checkpoints add to a step.
import { randomUUID } from 'node:crypto';
import { Sandbox } from 'e2b';
import { TestFleet } from '../test/support/fleet.ts';
import { startDistantStore } from './distant-store.ts';
import { AS_SHIPPED, echo, HOUR_MS, NO_POOL, withServers } from './rig.ts';
import { interleave } from './timing.ts';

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
        const write = (sandbox) => sandbox.files.write(randomUUID(), 'x'.repeat(10_000));
        const old = await create(CHECKPOINTS);
        // Sums, since a merge now and then is what a median would hide.
        const spans = [];
        while (spans.length < STEPS / SPAN) {
          const before = store.written;
          for (let step = 0; step < SPAN; step++) await write(old);
          spans.push((store.written - before) / 1024);
        }
        // In turns with a new sandbox's, since a host's speed drifts over the minutes that these steps take.
        const timed = (sandbox) => (time) => time(() => write(sandbox));
        const times = await interleave({ rounds: SPAN }, timed(old), timed(await create(CHECKPOINTS)));
        const note = `MiB for each ${SPAN} steps: ${spans.map((kib) => Math.round(kib / 1024)).join(', ')}`;
        return [times, { name: 'checkpoint-bytes', unit: 'KiB', ours: [spans.at(-1)], baseline: [spans[0]], note }];
      }),
  },
];
