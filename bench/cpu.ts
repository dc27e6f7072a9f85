// What aenv's own processes cost. Emulated guests hide that from every row that is timed.
import { spawn } from 'node:child_process';
import { randomBytes } from 'node:crypto';
import { once } from 'node:events';
import { join } from 'node:path';
import { buffer } from 'node:stream/consumers';
import { Sandbox, Template } from 'e2b';
import { AgentClient } from '../host/agent/client.ts';
import { RELEASE_MISSING, releaseProgram } from '../test/support/release.ts';
import { childrenOf, cpuOf, statOf } from './processes.ts';
import { echo, HOUR_MS, NO_POOL, withServers } from './rig.ts';
import { DIRTY_10_MIB } from './storage.ts';
import { interleave, percentile, quiet } from './timing.ts';

const CYCLES = 10;
const RELAYED_MB = 48;

async function cpuDuring(pid, work) {
  await quiet();
  const before = cpuOf(pid);
  await work();
  await quiet();
  return cpuOf(pid) - before;
}

async function cpuOfACycle(server) {
  let vmmMs = 0;
  const ms = await cpuDuring(server.process.pid, async () => {
    for (let count = 0; count < CYCLES; count++) {
      const sandbox = await Sandbox.create(server.options);
      await echo(sandbox);
      vmmMs += statOf(server.vmmOf(sandbox.sandboxId)).ms;
      await sandbox.kill();
    }
  });
  return (ms - vmmMs) / CYCLES;
}

const pauseOn = (server) => async (time) => {
  const sandbox = await Sandbox.create('large', server.options);
  await sandbox.commands.run(DIRTY_10_MIB);
  await time(() => sandbox.pause());
  await sandbox.kill();
};

export const CPU_ROWS = [
  {
    name: 'server-cpu',
    atMost: 0.35,
    ownServers: true,
    async run(_rig, rounds = 3) {
      if (RELEASE_MISSING) return console.error(`Skipped server-cpu, which ${RELEASE_MISSING}.`) ?? [];
      return withServers([{}, { launch: { program: await releaseProgram() } }], async (servers) => {
        const [ours, baseline] = [[], []];
        const temporal = childrenOf(servers[0].process.pid).find((pid) => statOf(pid).name === 'temporal');
        const inTemporal = [];
        while (ours.length <= rounds) {
          const before = cpuOf(temporal);
          ours.push(await cpuOfACycle(servers[0]));
          inTemporal.push((cpuOf(temporal) - before) / CYCLES);
          baseline.push(await cpuOfACycle(servers[1]));
        }
        const note = `the embedded Temporal takes ${percentile(inTemporal.slice(1), 0.5)} ms`;
        for (const { options } of servers) {
          await Template.build(Template().fromTemplate('base'), 'large', { ...options, cpuCount: 1, memoryMB: 1024 });
        }
        return [
          // In the first round, code is still being compiled.
          { ours: ours.slice(1), baseline: baseline.slice(1), note },
          { name: 'pause-release', atMost: 1, ...(await interleave({ rounds: 5 * rounds }, ...servers.map(pauseOn))) },
        ];
      });
    },
  },
  {
    name: 'relay',
    atMost: 2,
    unit: 'ms/MB',
    settings: NO_POOL,
    async run(rig, rounds = 3) {
      const content = Buffer.from(randomBytes(0.75e6 * RELAYED_MB).toString('base64'));
      const path = '/dev/shm/file';
      const sandbox = await Sandbox.create({ timeoutMs: HOUR_MS });
      const patient = { requestTimeoutMs: 0, timeoutMs: 0 };
      const samples = {};
      await (
        await rig.bare()
      ).withMachineSlots(1, async ([machineSlot]) => {
        await machineSlot.restore();
        const relay = spawn(process.execPath, [join(import.meta.dirname, 'plain-relay.ts'), machineSlot.address]);
        const agent = new AgentClient({ host: '127.0.0.1', port: Number(await once(relay.stdout, 'data')) });
        const at = { path, user: 'user' };
        const transfers = {
          upload: [
            () => sandbox.files.write(path, new Blob([content]), patient),
            () => agent.files.write(at, [content], {}),
          ],
          download: [
            () => sandbox.files.read(path, { format: 'bytes', ...patient }),
            async () => buffer((await agent.files.read(at, {})).content),
          ],
          output: [
            () => sandbox.commands.run(`cat ${path}`, patient),
            () => agent.run({ command: '/bin/cat', args: [path] }),
          ],
        };
        try {
          for (let round = 0; round < rounds; round++) {
            for (const [kind, [ours, plain]] of Object.entries(transfers)) {
              samples[kind] ??= { ours: [], baseline: [] };
              samples[kind].ours.push((await cpuDuring(rig.server.process.pid, ours)) / RELAYED_MB);
              samples[kind].baseline.push((await cpuDuring(relay.pid, plain)) / RELAYED_MB);
            }
          }
        } finally {
          agent.close();
          relay.kill();
        }
      });
      await sandbox.kill();
      return Object.entries(samples).map(([kind, measured]) => ({ name: `relay-${kind}`, ...measured }));
    },
  },
];
