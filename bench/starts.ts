// How soon a sandbox answers.
import { Sandbox } from 'e2b';
import { persistWorkflowId } from '../domain/names.ts';
import { eventually, recordedStatus } from '../test/support/server.ts';
import { echo, killAll, NO_POOL } from './rig.ts';
import { interleave } from './timing.ts';

const PATIENT = { requestTimeoutMs: 0 };

const bareRestore = (bare, snapshot) => (time) =>
  bare.withMachineSlots(1, ([machineSlot]) => time(machineSlot.restore), { spare: true, snapshot });

const bareCommands = (bare, count) => (time) =>
  bare.withMachineSlots(
    count,
    (machineSlots) =>
      time(() =>
        Promise.all(machineSlots.map((machineSlot) => machineSlot.restore().then(() => machineSlot.run('echo hello')))),
      ),
    { spare: count === 1 },
  );

async function createAndEcho() {
  const sandbox = await Sandbox.create(PATIENT);
  await echo(sandbox);
  return sandbox;
}

async function inSandbox(use) {
  const sandbox = await createAndEcho();
  await use(sandbox);
  await sandbox.kill();
}

const fromPool = (rig, create) => async (time) => {
  if (!rig.inDemand) await killAll((rig.inDemand = [await Sandbox.create(), await Sandbox.create()]));
  await eventually(async () => (await rig.server.node()).load.warmCount > 0);
  await (await time(create)).kill();
};

export const START_ROWS = [
  {
    name: 'create-warm',
    atMost: 0.25,
    run: async (rig, rounds = 20) =>
      interleave(
        { rounds },
        fromPool(rig, () => Sandbox.create()),
        bareRestore(await rig.bare()),
      ),
  },
  {
    name: 'first-command',
    atMost: 0.6,
    run: async (rig, rounds = 20) =>
      interleave({ rounds }, fromPool(rig, createAndEcho), bareCommands(await rig.bare(), 1)),
  },
  {
    name: 'create',
    atMost: 1.15,
    settings: NO_POOL,
    run: async (rig, rounds = 20) =>
      interleave(
        { rounds },
        async (time) => (await time(() => Sandbox.create())).kill(),
        bareRestore(await rig.bare()),
      ),
  },
  {
    name: 'resume',
    atMost: 1.15,
    settings: NO_POOL,
    async run(rig, rounds = 20) {
      const bare = await rig.bare();
      let paused;
      const ours = (time) =>
        inSandbox(async (sandbox) => {
          await sandbox.pause();
          const { id } = (await recordedStatus(rig.server.temporal, sandbox.sandboxId)).snapshot;
          const persist = rig.server.temporal.workflow.getHandle(persistWorkflowId(id));
          // The pause can be on record before its child workflow exists.
          await eventually(() => persist.describe().catch(() => undefined));
          await persist.result();
          paused = await bare.flatten(id);
          await time(() => sandbox.connect());
        });
      return interleave({ rounds }, ours, (time) => bareRestore(bare, paused)(time).then(paused.remove));
    },
  },
  {
    name: 'fork',
    atMost: 1.2,
    settings: NO_POOL,
    async run(rig, rounds = 3) {
      const fork = async (sandbox) => {
        const forks = await sandbox.fork({ count: 20, ...PATIENT });
        await Promise.all(forks.map(echo));
        return forks;
      };
      const ours = (time) => inSandbox(async (sandbox) => killAll(await time(() => fork(sandbox))));
      return interleave({ rounds }, ours, bareCommands(await rig.bare(), 20));
    },
  },
  {
    name: 'burst',
    atMost: 1.2,
    settings: NO_POOL,
    async run(rig, rounds = 2) {
      const ours = async (time) => killAll(await time(() => Promise.all(Array.from({ length: 100 }, createAndEcho))));
      return interleave({ rounds, warmUp: false }, ours, bareCommands(await rig.bare(), 100));
    },
  },
];
