import { Sandbox } from 'e2b';
import { expect, test } from 'vitest';
import { eventually } from '../../support/server.ts';

const HASH = 'a'.repeat(64);

export function requests(world) {
  test.for([
    ['name', {}],
    ['name', { name: 'two words' }],
    ['tags', { name: 'x', tags: ['a/b'] }],
    ['cpuCount', { name: 'x', cpuCount: 0 }],
    ['diskSizeMB', { name: 'x', diskSizeMB: 1 }],
    ['maxCpuCount', { name: 'x', cpuCount: 4, maxCpuCount: 2 }],
    ['maxMemoryMB', { name: 'x', memoryMB: 512, maxMemoryMB: 1000 }],
  ])('a request with a bad %s is a 400', async ([field, body]) => {
    const answer = await world.api('POST', '/v3/templates', body);
    expect(answer.body).toMatchObject({ code: 400, message: expect.stringContaining(field) });
  });

  test.for([
    [400, 'steps.0.type', { steps: [{ type: 'EXPOSE', args: ['80'] }] }],
    [400, 'in pairs', { steps: [{ type: 'ENV', args: ['A'] }] }],
    [400, 'not octal', { steps: [{ type: 'COPY', args: ['a', 'b', '', 'u+x'], filesHash: HASH }] }],
    [400, 'not been uploaded', { steps: [{ type: 'COPY', args: ['a', 'b'], filesHash: HASH }] }],
    [400, 'not an image name', { fromImage: 'Upper Case' }],
    [400, 'cannot be given with', { fromImage: 'busybox:1', fromTemplate: 'base' }],
    [404, 'base template', { fromTemplate: 'missing' }],
    [400, 'stages before it', { stages: [{ from: { stage: 0 }, steps: [] }] }],
  ])('a start is refused with %i, "%s"', async ([code, words, body]) => {
    const { started, status } = await world.submit('refused', body);
    expect(started.body).toMatchObject({ code, message: expect.stringContaining(words) });
    expect((await status()).status).toBe('waiting');
  });

  test('an upload needs the signature of its own hash', async () => {
    const hash = await world.upload(Buffer.from('anything'));
    const { present, url } = (await world.api('GET', `/templates/any/files/${hash}`)).body;
    expect(present).toBe(true);
    for (const wrong of [url.replace(hash, HASH), url.replace('expires=', 'expires=1'), url.split('?')[0]]) {
      expect((await fetch(wrong, { method: 'PUT', body: 'x' })).status).toBe(401);
    }
    expect((await world.api('GET', `/templates/any/files/${HASH}`)).body.present).toBe(false);
  });

  test('a missing image fails at the base step, and the failed name is listed, a page at a time', async () => {
    const build = await world.submit('missing', { fromImage: 'busybox:none' });
    expect(await build.ended()).toMatchObject({
      status: 'error',
      reason: { step: 'base', message: expect.stringContaining('busybox:none does not exist') },
    });
    const all = (await world.api('GET', '/templates')).body;
    expect(all).toContainEqual(expect.objectContaining({ aliases: ['missing'], buildStatus: 'error' }));
    expect(all).toContainEqual(expect.objectContaining({ aliases: ['base'], buildStatus: 'ready' }));

    const paged = [];
    for (let token = ''; token !== null;) {
      const { body, headers } = await world.api('GET', `/v2/templates?limit=2${token && `&nextToken=${token}`}`);
      expect(body.length).toBeLessThanOrEqual(2);
      paged.push(...body);
      token = headers.get('x-next-token');
    }
    expect(paged).toEqual(all);
    expect((await world.api('DELETE', '/templates/missing')).status).toBe(204);
    expect((await world.api('GET', '/templates/missing')).status).toBe(404);
  });

  test(
    'a start can be repeated but not changed, and deleting the template ends its build and its machine',
    { tags: ['full'] },
    async () => {
      const body = { fromImage: 'busybox:1', steps: [{ type: 'RUN', args: ['echo begun; sleep 999'] }] };
      const machines = () =>
        world.server.processes().filter(({ command }) => /^\S*(qemu-system|firecracker)/.test(command));
      const before = machines().length;
      const { templateID, buildID, status, logged } = await world.submit('doomed', body);
      const start = async (again) =>
        (await world.api('POST', `/v2/templates/${templateID}/builds/${buildID}`, again)).status;
      expect((await status()).status).toBe('building');
      expect(await start(body)).toBe(202);
      expect(await start({ fromImage: 'debian:12' })).toBe(409);

      await logged('begun');
      expect(machines()).toHaveLength(before + 1);
      expect((await world.api('DELETE', '/templates/doomed')).status).toBe(204);
      expect(await status()).toMatchObject({ status: 'error', reason: { message: 'The template was deleted.' } });
      await eventually(() => machines().length === before);
    },
  );

  test('a build that shares a run does the work itself when the first is deleted', { tags: ['full'] }, async () => {
    const body = { fromImage: 'busybox:1', steps: [{ type: 'RUN', args: ['echo leading; sleep 600'] }] };
    const first = await world.submit('leader', body);
    await first.logged('leading');
    const second = await world.submit('follower', body);
    await second.logged('leading');
    expect((await world.api('DELETE', '/templates/leader')).status).toBe(204);

    const handle = world.server.temporal.workflow.getHandle(`build/${second.buildID}`);
    const calls = async () =>
      (await handle.fetchHistory()).events.map((it) => it.activityTaskScheduledEventAttributes?.activityType.name);
    await eventually(async () => (await calls()).includes('bootBuildMachine'));
    expect((await second.status()).status).toBe('building');
    expect((await world.api('DELETE', '/templates/follower')).status).toBe(204);
    expect((await world.history(second.buildID)).summaries).toContain(`Share the run of build ${first.buildID}`);
  });

  test('a step that ends its machine each time fails the build', { tags: ['full'] }, async () => {
    const steps = [{ type: 'RUN', args: ['reboot -f; sleep 600', 'root'] }];
    const { status, reason, logEntries } = await (
      await world.submit('fatal', { fromImage: 'busybox:1', steps })
    ).ended();
    expect({ status, reason }).toMatchObject({
      status: 'error',
      reason: { message: expect.stringContaining('its machine keeps ending') },
    });
    expect(logEntries.filter(({ message }) => message.includes('The machine ended during'))).toHaveLength(3);
    expect((await world.api('DELETE', '/templates/fatal')).status).toBe(204);
  });

  test('a build whose workflow is terminated reports an error', async () => {
    const build = await world.submit('terminated', { fromImage: '127.0.0.1:1/unreachable' });
    await world.server.temporal.workflow.getHandle(`build/${build.buildID}`).terminate();
    expect((await build.ended()).reason.message).toContain('was terminated');
  });

  test('a name that does not look like an image is a 404 without a look-up', async () => {
    const lookUps = async () => (await world.server.temporal.workflow.count('WorkflowType = "inspectImage"')).count;
    const before = await lookUps();
    for (const name of ['nonexistent', 'busybox', 'library/busybox', 'default/gone:v1', 'gone:default']) {
      await expect(Sandbox.create(name)).rejects.toThrow(new RegExp(`Template '${name}' was not found\\.$`));
    }
    await expect(Sandbox.create('base:other')).rejects.toThrow('write docker.io/library/base:other.');
    expect(await lookUps()).toBe(before);
    await expect(Sandbox.create('busybox:none')).rejects.toThrow(/was not found.* does not exist/);
  });
}
