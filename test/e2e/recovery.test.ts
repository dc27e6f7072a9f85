import { Sandbox } from 'e2b';
import { expect, onTestFinished, test } from 'vitest';
import { TestFleet } from '../support/fleet.ts';
import { S3_MISSING } from '../support/s3.ts';
import { eventually, output, WITH_THREADS } from '../support/server.ts';
import { LONG_LIVED, times } from '../support/size.ts';

const [SANDBOXES, STEPS] = [10, 50];
const PATIENT = { timeoutMs: 0, requestTimeoutMs: 0 };

/** It keeps every number that it is sent, and in its memory only. */
const KEEPER =
  'mkfifo /dev/shm/in /dev/shm/out; while read n < /dev/shm/in; do all="$all$n "; echo "$all" > /dev/shm/out; done';
const commandOf = (number) => `printf '${number} ' >> log && echo ${number} > /dev/shm/in && cat /dev/shm/out log`;
const resultOf = (number) => {
  const numbers = times(number, (at) => `${at + 1} `).join('');
  return `${numbers}\n${numbers}`.trim();
};

test(
  'rollouts outlive a host that is destroyed with its disk, and no step is lost or applied twice',
  { timeout: 1_200_000 },
  async ({ skip }) => {
    if (S3_MISSING) skip(S3_MISSING);
    const fleet = await TestFleet.start({ apiServers: 2, hosts: 2, hostSettings: WITH_THREADS });
    onTestFinished(() => fleet.destroy());
    const get = async ({ sandboxId }, path) =>
      (await fleet.apiServers[1].api('GET', `/sandboxes/${sandboxId}/${path}`)).body;
    const sandboxes = await Promise.all(
      times(SANDBOXES, () =>
        Sandbox.create({ metadata: { 'aenv.checkpoints': 'true' }, ...LONG_LIVED, requestTimeoutMs: 0 }),
      ),
    );
    const victim = fleet.hostOf(sandboxes[0]);
    const doomed = sandboxes.filter((sandbox) => fleet.hostOf(sandbox) === victim);
    const [failures, progress] = [[], times(SANDBOXES, () => 0)];

    /** As a client should: once the sandbox is back, its record says whether a step without an answer has counted. */
    async function take(sandbox, number) {
      for (;;) {
        const result = await output(sandbox, commandOf(number), PATIENT).catch(
          (error) => void failures.push(error.message),
        );
        if (result !== undefined) return expect(result).toBe(resultOf(number));
        await eventually(() => sandbox.isRunning().catch(() => false), 300_000);
        const { steps } = await get(sandbox, 'steps');
        if (steps.some(({ command, checkpoint }) => command === commandOf(number) && checkpoint)) return;
      }
    }

    async function rollOut(sandbox, at) {
      await (await sandbox.commands.run(KEEPER, { background: true, ...PATIENT })).disconnect();
      await sandbox.commands.run('until [ -p /dev/shm/out ]; do sleep 0.1; done', PATIENT);
      while (progress[at] < STEPS) await take(sandbox, progress[at] + 1).then(() => progress[at]++);
    }

    async function loseHost() {
      await eventually(() => progress[0] >= STEPS / 2, 900_000);
      await victim.destroy();
      await fleet.aenv(['node', 'remove', victim.name]);
    }

    await Promise.all([...sandboxes.map(rollOut), loseHost()]);

    // For a command, the SDK shows a 503 without its message.
    expect(failures.filter((message) => !/step was interrupted|try again shortly|HTTP 503/.test(message))).toEqual([]);
    expect(failures).toContainEqual(expect.stringContaining('This step was interrupted'));
    for (const sandbox of sandboxes) {
      expect(await output(sandbox, commandOf(STEPS + 1), PATIENT)).toBe(resultOf(STEPS + 1));
      const counted = (await get(sandbox, 'steps')).steps.filter(({ checkpoint }) => checkpoint).slice(1);
      expect(counted.map(({ command }) => command)).toEqual(times(STEPS + 1, (at) => commandOf(at + 1)));
      const recoveries = (await get(sandbox, 'events')).events.filter(({ type }) => type === 'recover');
      expect(recoveries).toHaveLength(doomed.includes(sandbox) ? 1 : 0);
    }
  },
);
