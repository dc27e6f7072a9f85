// Whether ten times the input costs more than ten times as much.
import { once } from 'node:events';
import { connect } from 'node:net';
import { Sandbox, Template } from 'e2b';
import pLimit from 'p-limit';
import { busyboxLayer } from '../test/support/image-systems.ts';
import { file, image, layer } from '../test/support/images.ts';
import { startRegistry } from '../test/support/registry.ts';
import { times } from '../test/support/size.ts';
import { memoryInUse } from './density.ts';
import { killAll, NO_POOL } from './rig.ts';
import { interleave } from './timing.ts';

const pairs = (count, length) => Object.fromEntries(times(count, (at) => [`K${at}`, 'x'.repeat(length)]));

/** Each has its usual size, and what is done with an input of some size. */
function inputsOf({ server }, registry) {
  async function pull(time, layers) {
    const name = await registry.push(`growth/${crypto.randomUUID()}`, image([await busyboxLayer(), ...layers]));
    await time(() => Template.build(Template().fromImage(name), 'growth', { cpuCount: 1, memoryMB: 256 }));
  }
  async function connection() {
    const socket = connect(server.settings.AENV_PORT, '127.0.0.1');
    socket.write('GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n');
    await once(socket, 'data');
    return socket;
  }
  return {
    body: [
      12,
      async (time, size) => {
        const options = { metadata: pairs(size, 240), envs: pairs(size, 2000) };
        await (await time(() => Sandbox.create(options))).kill();
      },
    ],
    // The SDK allows no more than 20.
    forks: [
      2,
      async (time, count) => {
        const sandbox = await Sandbox.create();
        await killAll([sandbox, ...(await time(() => sandbox.fork({ count, requestTimeoutMs: 0 })))]);
      },
    ],
    layers: [
      12,
      (time, count) =>
        pull(
          time,
          times(count, () => layer([file(crypto.randomUUID())])),
        ),
    ],
    entries: [
      10_000,
      (time, count) => pull(time, [layer(times(count, (at) => file(`${at % 100}/${at}`, crypto.randomUUID())))]),
    ],
    connections: [
      1000,
      async (time, count) => {
        for (const socket of await time(() => pLimit(100).map(Array(count).fill(), connection))) socket.destroy();
      },
    ],
  };
}

/** Adds to `peaks` the most that the machine's memory in use has grown meanwhile. */
async function watchingMemory(peaks, work) {
  const before = memoryInUse().held;
  const timer = setInterval(() => peaks.push(memoryInUse().held - before), 50);
  return work().finally(() => clearInterval(timer));
}

export const GROWTH_ROW = {
  name: 'growth',
  atMost: 12,
  alone: true,
  settings: NO_POOL,
  async run(rig, rounds = 1) {
    const [registry, results] = [await startRegistry(), []];
    try {
      for (const [name, [usual, use]] of Object.entries(inputsOf(rig, registry))) {
        const [large, small] = [[0], [0]];
        const side = (size, peaks) => (time) => use((work) => time(() => watchingMemory(peaks, work)), size);
        await side(usual, [])((work) => work());
        const samples = await interleave({ rounds, warmUp: false }, side(10 * usual, large), side(usual, small));
        const [most, usually] = [large, small].map((peaks) => Math.round(Math.max(...peaks)));
        results.push({ name: `growth-${name}`, ...samples, note: `memory grew by ${most} MiB, and by ${usually}` });
      }
    } finally {
      await registry.stop();
    }
    return results;
  },
};
