// What a volume and a drive cost.
import { Sandbox, Volume } from 'e2b';
import { templateWithDrive } from '../test/support/drives.ts';
import { eventually } from '../test/support/server.ts';
import { echo, HOUR_MS, killAll, NO_POOL } from './rig.ts';
import { interleave } from './timing.ts';

const FILE_MIB = 256;

const run = (sandbox, command) => sandbox.commands.run(command, { timeoutMs: 0, user: 'root' });

const PREPARE_AND_TIME = {
  writes: (path) => [`rm -f ${path} && sync`, `dd if=/dev/shm/data of=${path} bs=1M conv=fsync`],
  reads: (path) => ['sync && echo 3 > /proc/sys/vm/drop_caches && dd --version', `dd if=${path} of=/dev/null bs=1M`],
};

async function mounted(rig) {
  rig.mounted ??= Promise.all([templateWithDrive(rig.server), Volume.create('for-creates')]);
  const [template, volume] = await rig.mounted;
  await rig.settled();
  return () => Sandbox.create(template, { volumeMounts: { '/data': volume } });
}

const created = (create) => async (time) => (await time(create)).kill();

const withEcho = (create) => () => create().then(async (sandbox) => (await echo(sandbox), sandbox));

export const VOLUME_ROWS = [
  {
    name: 'volume',
    atMost: 2,
    settings: NO_POOL,
    async run(rig, rounds = 5) {
      const volumeMounts = { '/data': await Volume.create('for-files') };
      const sandbox = await Sandbox.create(await rig.large(), { timeoutMs: HOUR_MS, volumeMounts });
      const source = `import os; b = os.urandom(1 << 20); f = open('/dev/shm/data', 'wb'); [f.write(b) for _ in range(${FILE_MIB})]`;
      await run(sandbox, `python3 -c "${source}"`);
      const rows = [];
      for (const [name, commandsFor] of Object.entries(PREPARE_AND_TIME)) {
        const sides = ['/data/file', '/file'].map(commandsFor).map(([prepare, timed]) => async (time) => {
          await run(sandbox, prepare);
          await time(() => run(sandbox, timed));
        });
        rows.push({ name: `volume-${name}`, ...(await interleave({ rounds }, ...sides)) });
      }
      await sandbox.kill();
      return rows;
    },
  },
  {
    name: 'create-mounted',
    atMost: 1.5,
    settings: NO_POOL,
    async run(rig, rounds = 20) {
      const sides = [await mounted(rig), () => Sandbox.create()];
      return [
        await interleave({ rounds }, ...sides.map(created)),
        { name: 'command-mounted', ...(await interleave({ rounds }, ...sides.map(withEcho).map(created))) },
      ];
    },
  },
  {
    name: 'create-mounted-warm',
    async run(rig, rounds = 20) {
      const sides = [await mounted(rig), () => Sandbox.create()];
      for (const create of sides) await killAll([await create(), await create()]);
      const fromPool = (create) => async (time) => {
        await eventually(async () => (await rig.server.node()).load.warmCount >= sides.length);
        await created(create)(time);
      };
      return interleave({ rounds }, ...sides.map(fromPool));
    },
  },
];
