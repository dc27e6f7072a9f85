import { Sandbox } from 'e2b';

const FORKS = 4;

async function echo(sandbox) {
  const { stdout } = await sandbox.commands.run('echo hello');
  if (stdout !== 'hello\n') throw new Error(`echo printed ${stdout}`);
}

async function onBare({ bare }, count, use) {
  const berths = [];
  while (berths.length < count) berths.push(await bare.berth());
  await use(...berths);
  await Promise.all(berths.map((berth) => berth.end()));
}

async function inSandbox(use) {
  const sandbox = await Sandbox.create();
  await echo(sandbox);
  await use(sandbox);
  await sandbox.kill();
}

const bareRestore = (bench) => onBare(bench, 1, (berth) => bench.time(berth.restore));

const bareCommands = (count) => (bench) =>
  onBare(bench, count, (...berths) =>
    bench.time(() => Promise.all(berths.map((berth) => berth.restore().then(berth.echo)))),
  );

/** Each side of a row calls `bench.time` once. Ours goes through the stock SDK. */
export const ROWS = [
  {
    name: 'create',
    limit: 2.5,
    ours: async ({ time }) => (await time(() => Sandbox.create())).kill(),
    baseline: bareRestore,
  },
  {
    name: 'first-command',
    async ours({ time }) {
      const sandbox = await time(async () => {
        const created = await Sandbox.create();
        await echo(created);
        return created;
      });
      await sandbox.kill();
    },
    baseline: bareCommands(1),
  },
  {
    name: 'pause',
    ours: ({ time }) => inSandbox((sandbox) => time(() => sandbox.pause())),
    baseline: (bench) =>
      onBare(bench, 1, async (berth) => {
        await berth.restore();
        await berth.echo();
        await bench.time(berth.save);
      }),
  },
  {
    name: 'resume',
    limit: 2.5,
    ours: ({ time }) =>
      inSandbox(async (sandbox) => {
        await sandbox.pause();
        await time(() => sandbox.connect());
      }),
    baseline: bareRestore,
  },
  {
    name: 'fork',
    ours: ({ time }) =>
      inSandbox(async (sandbox) => {
        const forks = await time(async () => {
          const children = await sandbox.fork({ count: FORKS });
          await Promise.all(children.map(echo));
          return children;
        });
        await Promise.all(forks.map((fork) => fork.kill()));
      }),
    baseline: bareCommands(FORKS),
  },
];
