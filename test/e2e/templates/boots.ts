// A template's memory is a cache, which is made again for another size or another VMM.
import { Sandbox } from 'e2b';
import { expect, test } from 'vitest';
import { ageTemplate, buildOf } from '../../support/catalog.ts';
import { output } from '../../support/server.ts';

/** As many servers do, it refuses to start over the lock file of an earlier run. */
const START = 'mkdir /lock || exit 1; echo $$ > /lock/pid; exec sleep 9999';
const REPORT = 'cat /proc/$(cat /lock/pid)/comm; nproc; grep MemTotal /proc/meminfo';

export function boots(world) {
  const create = (fields) => world.api('POST', '/v2/sandboxes', { templateID: 'sized', ...fields });
  const connect = ({ sandboxId }, body) => world.api('POST', `/v2/sandboxes/${sandboxId}/connect`, body);
  async function build(name) {
    const stages = [{ from: { image: 'busybox:1' }, steps: [] }];
    const plan = { stages, startCmd: `${START} # ${name}`, readyCmd: 'test -s /lock/pid' };
    const { templateID, ended } = await world.submit(name, plan, { maxCpuCount: 2, maxMemoryMB: 512 });
    expect(await ended()).toMatchObject({ status: 'ready' });
    return templateID;
  }
  async function machineOf(sandbox) {
    const [started, cpus, memory] = (await output(sandbox, REPORT)).split('\n');
    return { started, cpuCount: Number(cpus), memoryMB: Math.ceil(/\d+/.exec(memory) / 1024 / 128) * 128 };
  }

  test(
    'a size is chosen at create, within the maximum, and its one boot serves all who ask',
    { tags: ['full'] },
    async () => {
      const templateID = await build('sized');
      for (const wanted of [{ cpuCount: 3 }, { memoryMB: 128 }, { memoryMB: 300 }, { memoryMB: 640 }]) {
        expect((await create(wanted)).body).toMatchObject({
          code: 400,
          message: expect.stringContaining(Object.keys(wanted)[0]),
        });
      }

      const size = { cpuCount: 1, memoryMB: 384 };
      const answers = [...(await Promise.all([create(size), create(size)])), await create(size)];
      expect(answers.map(({ status }) => status)).toEqual([201, 201, 201]);
      const [sandbox, ...others] = await Promise.all(answers.map(({ body }) => Sandbox.connect(body.sandboxID)));
      await Promise.all(others.map((other) => other.kill()));
      expect(await machineOf(sandbox)).toEqual({ started: 'sleep', ...size });
      expect((await world.api('GET', `/sandboxes/${sandbox.sandboxId}`)).body).toMatchObject({
        ...size,
        maxMemoryMB: 512,
      });
      expect((await buildOf(world.server, 'sized')).boots).toHaveLength(1);
      expect((await world.api('GET', `/templates/${templateID}`)).body.builds).toMatchObject([{ maxCpuCount: 2 }]);

      expect((await connect(sandbox, { cpuCount: 2 })).status).toBe(200);
      await sandbox.pause();
      for (const [body, message] of [
        [{ memoryMB: 512 }, 'paused with its memory'],
        [{ memoryMB: 256, memory: false }, 'must be from 384 to 512'],
      ]) {
        expect((await connect(sandbox, body)).body).toMatchObject({
          code: 400,
          message: expect.stringContaining(message),
        });
      }
      expect(await sandbox.getInfo()).toMatchObject({ state: 'paused', ...size });
      await sandbox.kill();
    },
  );

  test(
    'a template that another VMM saved is booted, and a resume that boots takes a new size',
    { tags: ['full'] },
    async () => {
      await build('aged');
      await ageTemplate(world.server, 'aged');
      const sandbox = await Sandbox.create('aged');
      expect(await machineOf(sandbox)).toEqual({ started: 'sleep', cpuCount: 1, memoryMB: 256 });
      expect((await buildOf(world.server, 'aged')).boots).toHaveLength(1);

      await world.api('POST', `/sandboxes/${sandbox.sandboxId}/pause`, { memory: false });
      const size = { cpuCount: 2, memoryMB: 384 };
      expect((await connect(sandbox, size)).status).toBe(201);
      await sandbox.pause();
      const [fork] = await (await sandbox.connect()).fork();
      for (const each of [sandbox, fork]) {
        expect(await each.getInfo()).toMatchObject(size);
        expect(await output(each, 'nproc')).toBe('2');
        await each.kill();
      }
    },
  );
}
