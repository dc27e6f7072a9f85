// What many sandboxes cost.
import { readFileSync } from 'node:fs';
import { setTimeout as sleep } from 'node:timers/promises';
import { Sandbox } from 'e2b';
import pLimit from 'p-limit';
import { metadataHashes } from '../domain/metadata.ts';
import { randomId } from '../domain/ids.ts';
import { SANDBOX_WORKFLOW } from '../domain/names.ts';
import { SEARCH_ATTRIBUTES } from '../domain/search-attributes.ts';
import { eventually, recordedStatus } from '../test/support/server.ts';
import { startOptions } from '../workflows/sandbox/starting.ts';
import { echo, HOUR_MS, killAll, NO_POOL } from './rig.ts';
import { interleave, percentile, quiet, sample } from './timing.ts';

const COUNT = 200;
const BATCH = 100;
const USE_AND_FREE = 'dd if=/dev/zero of=/dev/null bs=300M count=1';

/** The whole machine's memory in use, in MiB: with the page cache, and without what the kernel can drop of it. */
export function memoryInUse() {
  const text = readFileSync('/proc/meminfo', 'utf8');
  const [total, free, available] = ['MemTotal', 'MemFree', 'MemAvailable'].map(
    (name) => new RegExp(`^${name}: +(\\d+)`, 'm').exec(text)[1] / 1024,
  );
  return { withCache: total - free, held: total - available, total };
}

/** Beyond this the host would take memory back, and a row would measure that, or starve the machine. */
function isShortOfMemory() {
  const { held, total } = memoryInUse();
  return held > 0.7 * total;
}

/** Guests report their free pages over some seconds. */
async function settledMemory() {
  for (let before = Infinity; ; await sleep(3_000)) {
    const now = memoryInUse();
    if (now.held > before - 30) return now;
    before = now.held;
  }
}

const many = (count, make) => pLimit(3).map(Array.from({ length: count }), make);

async function createAndEcho(template, options) {
  const sandbox = await Sandbox.create(template, { timeoutMs: HOUR_MS, ...options });
  await echo(sandbox);
  return sandbox;
}

/** Real workflows of paused sandboxes, which share one snapshot because making 10,000 would take an hour. */
async function addPaused({ server }, model, count) {
  const status = await recordedStatus(server.temporal, model.sandboxId);
  const { facts } = (await server.workflow(model.sandboxId).describe()).memo;
  const { workflow } = server.temporal;
  const paused = async () => (await workflow.count(`${SEARCH_ATTRIBUTES.state.name} = 'paused'`)).count;
  const start = (_, index) => {
    const metadata = { run: String(index) };
    const own = { ...facts, id: randomId(), startedAt: new Date().toISOString(), metadata };
    return workflow.start(
      SANDBOX_WORKFLOW,
      startOptions({ facts: own, status, metadataHashes: metadataHashes(metadata) }),
    );
  };
  const wanted = (await paused()) + count;
  // In batches, or their first tasks would still be queued in front of the sandboxes that are timed.
  for (let made = 0; made < count; made += BATCH) {
    const last = (await pLimit(16).map(Array.from({ length: BATCH }), start)).at(-1);
    await eventually(async () => {
      const { pendingWorkflowTask, pendingActivities } = (await last.describe()).raw;
      return !pendingWorkflowTask && pendingActivities.length === 0;
    }, HOUR_MS);
  }
  while ((await paused()) < wanted) await sleep(1_000);
  await quiet(60_000);
}

export const DENSITY_ROWS = [
  {
    name: 'overcommit',
    atLeast: 15,
    unit: 'MiB',
    alone: true,
    async run(rig) {
      const template = await rig.large();
      const sandboxes = [];
      await many(COUNT, async () => {
        if (isShortOfMemory()) return;
        const sandbox = await Sandbox.create(template, { timeoutMs: HOUR_MS, metadata: { 'aenv.idleSeconds': '0' } });
        await sandbox.commands.run(USE_AND_FREE, { timeoutMs: 0 });
        sandboxes.push(sandbox);
      });
      const held = async () => ({
        ours: [sandboxes.length * 1024],
        baseline: [(await settledMemory()).withCache - rig.memoryBefore.withCache],
      });
      const fresh = await held();
      const suspended = sandboxes.length - (await rig.server.node()).load.sandboxCount;
      if (suspended > 0) throw new Error(`${suspended} sandboxes were suspended, so they did not all run`);
      if (sandboxes.length < COUNT) fresh.note = `this machine had memory for only ${sandboxes.length} sandboxes`;
      await pLimit(2).map(sandboxes, (sandbox) => sandbox.pause().then(() => sandbox.connect({ timeoutMs: HOUR_MS })));
      await rig.settled();
      return [fresh, { name: 'overcommit-resumed', atLeast: undefined, ...(await held()) }];
    },
  },
  {
    name: 'idle',
    atMost: 0.1,
    unit: 'MiB',
    alone: true,
    settings: NO_POOL,
    async run(rig, rounds = 20) {
      await killAll(await many(20, () => createAndEcho('base')));
      const empty = (await settledMemory()).held;
      const machine = await many(COUNT, () => createAndEcho('base'));
      const baseline = [(await settledMemory()).held - empty];
      await killAll(machine);

      const idle = await many(COUNT, () => createAndEcho('base', { metadata: { 'aenv.idleSeconds': '1' } }));
      await eventually(async () => (await rig.server.node()).load.sandboxCount === 0, HOUR_MS);
      await rig.settled();
      const ours = [(await settledMemory()).held - empty];
      const echoOnce = (sandbox, time) => time(() => echo(sandbox)).then(() => sandbox.kill());
      const wakes = await interleave(
        { rounds },
        (time) => echoOnce(idle.pop(), time),
        async (time) => echoOnce(await createAndEcho('base'), time),
      );
      return [
        { ours, baseline },
        { name: 'idle-wake', unit: 'ms', atMost: undefined, ...wakes },
      ];
    },
  },
  {
    name: 'scale',
    atMost: 1.5,
    alone: true,
    settings: NO_POOL,
    async run(rig, rounds = 20) {
      const model = await Sandbox.create();
      await model.pause();
      const createAndList = async (time) => {
        const metadata = { run: randomId() };
        const [sandbox, listed] = await time(async () => [
          await Sandbox.create({ metadata }),
          await Sandbox.list({ query: { metadata } }).nextItems(),
        ]);
        if (listed.length !== 1) throw new Error('the listing missed a sandbox');
        await sandbox.kill();
      };
      const measure = async () => {
        const samples = [];
        while (samples.length < rounds + 3) samples.push(await sample(createAndList));
        return samples.slice(3);
      };
      await addPaused(rig, model, 1_000);
      const baseline = await measure();
      await addPaused(rig, model, 9_000);
      const ours = await measure();
      const pages = [];
      while (pages.length < 5) pages.push(await sample((time) => time(() => Sandbox.list().nextItems())));
      return { ours, baseline, note: `an unfiltered page beside 10,000: ${Math.round(percentile(pages, 0.5))} ms` };
    },
  },
];
