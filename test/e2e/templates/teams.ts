// What one team's builds leave for another's. test/integration/images/teams.test.ts has the caches of images.
import { Sandbox, Template } from 'e2b';
import { afterAll, beforeAll, expect, test } from 'vitest';
import { file, image, layer, tar } from '../../support/images.ts';
import { REGISTRY_LOGIN, startRegistry } from '../../support/registry.ts';
import { eventually, output } from '../../support/server.ts';
import { addTeam } from '../../support/teams.ts';
import { SMALL } from './world.ts';

const sh = (command, mounts) => ({ type: 'RUN', label: 'RUN', argv: ['/bin/sh', '-c', command], mounts });
const OWNERSHIP = { mode: 0o700, uid: 0, gid: 0 };

async function build(team, name, steps, secrets) {
  const { templateID, buildID } = (await team.api('POST', '/v3/templates', { name, ...SMALL })).body;
  const path = `/templates/${templateID}/builds/${buildID}`;
  const stages = [{ from: { image: 'busybox:1' }, steps }];
  expect(await team.api('POST', `/v2${path}`, { stages, secrets })).toMatchObject({ status: 202 });
  return eventually(async () => {
    const { body } = await team.api('GET', `${path}/status`);
    return body.status !== 'building' && body;
  }, 200_000);
}

async function outputIn(team, template, command) {
  const sandbox = await Sandbox.create(template, team.options);
  return output(sandbox, command).finally(() => sandbox.kill());
}

export function teams(world) {
  let red, blue, guarded;
  beforeAll(async () => {
    guarded = await startRegistry({ auth: 'basic' });
    [red, blue] = [
      await addTeam(world.server, 'red', { privateRegistries: true }),
      await addTeam(world.server, 'blue'),
    ];
  });
  afterAll(() => guarded?.stop());

  test("the same steps get each team's own files, secret and cache mount", async () => {
    const filesHash = 'f'.repeat(64);
    const mounts = [
      { type: 'secret', id: 'token', target: '/token', required: true, ...OWNERSHIP },
      { type: 'cache', id: 'cache', target: '/cache', readOnly: false, source: '.', ...OWNERSHIP },
    ];
    const steps = [
      sh('cat /token >> /cache/seen; cp /cache/seen /seen', mounts),
      { type: 'COPY', label: 'COPY', from: { filesHash }, sources: ['.'], dest: '/' },
    ];
    for (const team of [red, blue]) {
      const { url } = (await team.api('GET', `/templates/any/files/${filesHash}`)).body;
      await fetch(url, { method: 'PUT', body: tar([file('uploaded', `${team.name}'s files`)]) });
    }
    for (const team of [red, blue]) {
      expect(await build(team, 'app', steps, { token: btoa(`${team.name}'s secret, `) })).toMatchObject({
        status: 'ready',
      });
      expect(await outputIn(team, 'app', 'cat /seen /uploaded')).toBe(`${team.name}'s secret, ${team.name}'s files`);
    }
  });

  test("a step that loads a private image is not another team's way to it", async () => {
    const app = image([layer([file('a')])]);
    const name = `${await guarded.push('loaded:1', app)}@${app.digest}`;
    const { username, password } = REGISTRY_LOGIN;
    const load = (login) => [
      { type: 'LOAD', label: 'Load', argv: ['wc'], images: [{ image: name, tag: 'loaded:1', login }] },
    ];
    expect(await build(red, 'loader', load({ username, password }))).toMatchObject({ status: 'ready' });
    expect((await build(blue, 'loader', load())).reason.message).toContain('aenv team set blue --private-registries');
  });

  test("a create from an image makes the team's own template, and a private image is shared only by publishing", async () => {
    const name = await world.registry.push('created:1', image([world.busybox, layer([file('mark', 'created')])]));
    const cold = (team) => team.api('POST', '/sandboxes-cold', { image: name, ...SMALL });
    const created = await cold(red);
    expect(created).toMatchObject({ status: 201 });
    const { templateID, sandboxID } = created.body;
    await red.api('DELETE', `/sandboxes/${sandboxID}`);
    expect(await cold(blue)).toMatchObject({
      status: 403,
      body: { message: expect.stringContaining('--private-registries') },
    });
    await expect(Sandbox.create(templateID, blue.options)).rejects.toThrow('was not found');

    await red.api('PATCH', `/v2/templates/${templateID}`, { public: true });
    expect((await blue.api('GET', `/templates/${templateID}`)).body.names).toEqual([]);
    await Template.build(Template().fromTemplate(templateID).runCmd('cp /mark /copy'), 'derived', {
      ...SMALL,
      ...blue.options,
    });
    expect(await outputIn(blue, 'derived', 'cat /copy')).toBe('created');
  });
}
