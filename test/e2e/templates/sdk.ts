import { chmodSync, linkSync, mkdirSync, readdirSync, readFileSync, symlinkSync, writeFileSync } from 'node:fs';
import { extname, join } from 'node:path';
import { Sandbox, Template, waitForFile, waitForURL } from 'e2b';
import { execa } from 'execa';
import { expect, onTestFinished, test } from 'vitest';
import { muslLoader } from '../../support/image-systems.ts';
import { file, image, layer } from '../../support/images.ts';
import { REGISTRY_LOGIN, startRegistry } from '../../support/registry.ts';
import { output } from '../../support/server.ts';
import { pythonWithSdk } from '../../support/toolchain.ts';

export function sdkBuilds(world) {
  const at = (path) => join(world.folder, path);
  const LONG_NAME = 'n'.repeat(150);
  const app = () =>
    Template({ fileContextPath: world.folder })
      .fromImage('debian:12')
      .runCmd('echo "ran as $(whoami) in $PWD"; date +%s%N > stamp')
      .setEnvs({ TOKEN: 'hush-hush', PATH: '$HOME/bin:$PATH', LITERAL: '$(whoami)' })
      .copy('tree', '/srv/tree')
      .copy('run.sh', 'bin/')
      .copy('*.txt', '/srv/texts', { user: 'root', mode: 0o600 })
      .setWorkdir('/a')
      .setWorkdir('b');
  const finished = (template) =>
    template.setUser('nobody').setStartCmd('sleep 0.5; echo $$ > /tmp/up; exec sleep 9999', waitForFile('/tmp/up'));
  let first;

  test("steps give Docker's layout, modes, variables, user and folder, in one boot", async () => {
    mkdirSync(at('tree/empty'), { recursive: true });
    for (const name of ['tree/.hidden', `tree/${LONG_NAME}`, 'a.txt', 'b.txt']) writeFileSync(at(name), 'one');
    writeFileSync(at('run.sh'), '#!/bin/sh\necho run\n');
    chmodSync(at('run.sh'), 0o750);
    chmodSync(at('tree/.hidden'), 0o640);
    symlinkSync('.hidden', at('tree/link'));
    linkSync(at('tree/.hidden'), at('tree/twin'));

    first = await world.build(finished(app()), 'app');
    expect(first.log).toContain('ran as user in /home/user');
    const sbx = await Sandbox.create('app', { envs: { B: 'sandbox', C: 'sandbox' } });
    expect(await sbx.getInfo()).toMatchObject({ cpuCount: 1, memoryMB: 256, name: 'app' });
    const report = 'whoami; pwd; tool; echo $A $B $C $TOKEN "$LITERAL"; kill -0 $(cat /tmp/up) && echo started';
    expect(await output(sbx, report, { envs: { C: 'command' } })).toBe(
      'nobody\n/a/b\ntool\nimage sandbox command hush-hush $(whoami)\nstarted',
    );
    const files = 'stat -c "%N %U %a %h" /srv/tree/{.hidden,link} /srv/texts/* ~user/bin/*; ls -A /srv/tree; run.sh';
    expect((await output(sbx, files, { user: 'root' })).split('\n')).toEqual([
      "'/srv/tree/.hidden' user 640 2",
      "'/srv/tree/link' -> '.hidden' user 777 1",
      "'/srv/texts/a.txt' root 600 1",
      "'/srv/texts/b.txt' root 600 1",
      "'/home/user/bin/run.sh' user 750 1",
      ...['.hidden', 'empty', 'link', LONG_NAME, 'twin', 'run'],
    ]);
    first.stamp = await sbx.files.read('/home/user/stamp');
    await sbx.kill();

    const { summaries, boots, text } = await world.history(first.buildId);
    expect(summaries).toContain('[2/8] ENV TOKEN PATH LITERAL');
    expect(boots).toBe(1);
    // The steps' snapshots would hold up a drain.
    const left = readdirSync(join(world.server.home, 'host/snapshots')).filter((name) =>
      name.startsWith(first.buildId),
    );
    expect(left.map((name) => extname(name)).sort()).toEqual(['.durable', '.json', '.state']);
    expect(text).toContain('debian:12');
    expect(text).not.toContain('hush-hush');
  });

  test('an unchanged build boots nothing, and a changed file reruns only the steps from its COPY on', async () => {
    const same = await world.build(finished(app()), 'app');
    expect((await world.history(same.buildId)).boots).toBe(0);

    writeFileSync(at('b.txt'), 'two');
    const { log } = await world.build(finished(app()), 'app');
    expect(log).toContain('CACHED [4/8] COPY run.sh bin/');
    expect(log).toContain('[5/8] COPY *.txt /srv/texts');
    const sbx = await Sandbox.create('app');
    expect(await sbx.files.read('/srv/texts/b.txt')).toBe('two');
    expect(await sbx.files.read('/home/user/stamp')).toBe(first.stamp);
    await sbx.kill();
  });

  test('a failed build names its step and shows the output, and the name keeps its previous build', async () => {
    const before = (await world.api('GET', '/templates/app')).body;
    const failure = await world.build(app().runCmd('echo "it $((6*7))" >&2; exit 3'), 'app').catch((error) => error);
    expect(failure.name).toBe('BuildError');
    expect(failure.message).toMatch(/^\[8\/8\] RUN echo .*: exit status 3\nit 42$/);

    const after = (await world.api('GET', '/templates/app')).body;
    expect(after).toMatchObject({ buildID: before.buildID, buildStatus: 'ready', buildCount: 3 });
    expect(after.builds.map(({ status }) => status)).toEqual(['error', 'ready', 'ready', 'ready']);
    const { reason } = await Template.getBuildStatus({
      templateId: after.templateID,
      buildId: after.builds[0].buildID,
    });
    expect(reason.step).toBe('8');
    expect(reason.logEntries.at(-1).message).toBe('it 42');
  });

  test(
    '16 clients that each build a missing name share one run, from a Dockerfile whose CMD exits at once',
    { tags: ['full'] },
    async () => {
      // A Dockerfile's CMD comes with a wait of 20 s.
      const template = () => {
        const made = Template().fromDockerfile('FROM debian:12\nCMD ["bash"]');
        return Object.assign(made, { readyCmd: 'sleep 1' });
      };
      const builds = [];
      const sandboxes = await Promise.all(
        Array.from({ length: 16 }, async () => {
          if (!(await Template.exists('shared'))) builds.push(await world.build(template(), 'shared'));
          return Sandbox.create('shared');
        }),
      );
      expect((await sandboxes[15].files.write('x', 'text')).path).toBe('/home/user/x');
      expect(await output(sandboxes[15], 'whoami; stat -c %U x')).toBe('user\nuser');
      await Promise.all(sandboxes.map((sbx) => sbx.kill()));

      const histories = await Promise.all(builds.map(({ buildId }) => world.history(buildId)));
      expect(histories).toHaveLength(16);
      expect(histories.reduce((sum, { boots }) => sum + boots, 0)).toBe(1);
      expect(builds.filter(({ log }) => log.includes('Running the start command')).length).toBeGreaterThan(1);
    },
  );

  test('tags name builds, and deleting a template breaks no sandbox or snapshot', async () => {
    const { templateID, buildID } = (await world.api('GET', '/templates/app')).body;
    expect(await Template.assignTags('app', ['v1', 'stable'])).toEqual({ buildId: buildID, tags: ['v1', 'stable'] });
    await Template.removeTags('app', 'v1');
    expect((await Template.getTags(templateID)).map(({ tag }) => tag)).toEqual(['default', 'stable']);
    expect(await Template.exists('app:v1')).toBe(false);
    await expect(Sandbox.create('app:v1')).rejects.toThrow("Template 'app:v1' was not found.");
    await expect(Template.assignTags('app:', 'x')).rejects.toThrow('400');
    expect((await world.api('PATCH', `/v2/templates/${templateID}`, { public: true })).body.names).toEqual([
      'default/app',
    ]);
    expect((await world.api('GET', '/templates/aliases/app')).body).toEqual({ templateID, public: true });

    const sbx = await Sandbox.create('app:stable');
    const { snapshotId } = await sbx.createSnapshot();
    await sbx.pause();
    expect((await world.api('DELETE', `/templates/${templateID}`)).status).toBe(204);
    expect((await world.api('DELETE', `/templates/${templateID}`)).status).toBe(404);
    expect(await Template.exists('app')).toBe(false);
    expect((await world.api('GET', '/templates')).body.map(({ aliases }) => aliases[0])).not.toContain('app');
    for (const survivor of [await sbx.connect(), await Sandbox.create(snapshotId)]) {
      expect(await survivor.files.read('/srv/texts/b.txt')).toBe('two');
      await survivor.kill();
    }
  });

  test(
    'the Python SDK builds from a private registry, and no history holds the password',
    { tags: ['full'] },
    async () => {
      const registry = await startRegistry({ auth: 'bearer' });
      onTestFinished(() => registry.stop());
      const name = await registry.push('private:1', image([world.busybox]));
      await expect(world.build(Template().fromImage(name), 'python')).rejects.toThrow('give credentials');

      writeFileSync(at('index.html'), 'page\n');
      const { username, password } = REGISTRY_LOGIN;
      const script = join(import.meta.dirname, 'build.py');
      const { stdout } = await execa(await pythonWithSdk(), [script, world.folder, name, username, password]);
      expect((await world.history(stdout)).text).not.toContain(password);
    },
  );

  test(
    "a build on a sandbox's snapshot has its unflushed files, and the free space that was asked for",
    { tags: ['full'] },
    async () => {
      const source = await Sandbox.create('python');
      await source.files.write('site/late.html', 'late');
      const { snapshotId } = await source.createSnapshot();
      await source.kill();
      const template = Template()
        .fromTemplate(snapshotId)
        .setStartCmd('sleep 0.5; httpd -f -p 8081 -h site', waitForURL('http://localhost:8081/late.html'));
      await world.build(template, 'child', { minFreeDiskMb: 20_000 });
      const sbx = await Sandbox.create('child');
      const [page, greeting, free] = (
        await output(sbx, 'wget -qO- 127.0.0.1:8081/late.html; echo; echo $GREETING; echo $(($(stat -fc %a /) / 256))')
      ).split('\n');
      expect([page, greeting]).toEqual(['late', 'hello from user']);
      expect(Number(free)).toBeGreaterThanOrEqual(20_000);
      await sbx.kill();
    },
  );

  test('a musl image builds and runs, and skipCache runs its steps again', { tags: ['full'] }, async () => {
    const loader = '/lib/ld-musl-x86_64.so.1';
    const musl = layer([file(loader.slice(1), readFileSync(await muslLoader()), { mode: 0o755 })]);
    const name = await world.registry.push('musl:1', image([world.busybox, musl]));
    const template = () => Template().fromImage(name).runCmd(`${loader} 2>&1 | head -n 1 | tee libc`);
    const ran = async (options) => (await world.build(template(), 'musl', options)).log.includes('musl libc (x86_64)');
    expect([await ran(), await ran(), await ran({ skipCache: true })]).toEqual([true, false, true]);

    const sbx = await Sandbox.create('musl');
    expect(await sbx.files.read('libc')).toBe('musl libc (x86_64)\n');
    expect(await output(sbx, `${loader} 2>&1 | head -n 1`)).toBe('musl libc (x86_64)');
    await sbx.kill();
  });

  test('RUN as an unknown user fails in the words that clients look for', { tags: ['full'] }, async () => {
    const template = Template().fromTemplate('python').runCmd('whoami', { user: 'root123' });
    await expect(world.build(template, 'never')).rejects.toThrow(
      "failed to run command 'whoami': command failed: unauthenticated: invalid username: 'root123'",
    );
    expect(await Template.exists('never')).toBe(false);
  });
}
