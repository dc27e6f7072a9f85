import { readdirSync, rmSync, statSync } from 'node:fs';
import { join } from 'node:path';
import { Sandbox } from 'e2b';
import { afterAll, expect, test } from 'vitest';
import { image } from '../../support/images.ts';
import { output } from '../../support/server.ts';
import { filesWith, marker } from '../../support/traces.ts';
import { User } from '../cli-user.ts';

export function dockerfiles(world) {
  const user = new User();
  afterAll(() => rmSync(user.home, { recursive: true }));

  /** Runs `aenv build` on a folder of these files. */
  async function build(name, files, args = [], env = {}) {
    user.write(Object.fromEntries(Object.entries(files).map(([path, content]) => [join(name, path), content])));
    const command = ['build', name, '--name', name, '--cpu', '1', '--mem', '256', ...args];
    const { exitCode, stderr: log } = await user.run(command, { env: { ...world.server.env, ...env } });
    return { exitCode, log, lines: log.split('\n').map((line) => line.trim()) };
  }

  async function built(...args) {
    const result = await build(...args);
    expect(result.exitCode, result.log).toBe(0);
    return result;
  }

  async function linesIn(template, script) {
    const sbx = await Sandbox.create(template);
    return (await output(sbx, script).finally(() => sbx.kill())).split('\n');
  }

  test("a Dockerfile's own command may fail, and one that was asked for may not", async () => {
    const Dockerfile = 'FROM busybox:1\nHEALTHCHECK CMD false\nCMD ["/bin/sh", "-c", "/absent.sh"]';
    const { log } = await built('own', { Dockerfile });
    expect(log).toContain('Warning: the start command failed with exit status 127');
    expect(await linesIn('own', 'echo works')).toEqual(['works']);
    expect((await built('own', { Dockerfile })).log).toContain('Warning: the start command failed');
    const absent = await built('own', { Dockerfile: 'FROM busybox:1\nCMD ["/absent"]' });
    expect(absent.log).toContain("Warning: the start command failed: there is no program '/absent'");
    for (const flag of ['--start-cmd=/absent.sh', '--probe=80']) {
      const { exitCode, lines } = await build('own', { Dockerfile }, [flag]);
      expect([exitCode, lines.at(-1)]).toEqual([1, expect.stringContaining('the start command failed')]);
    }
  });

  test('a command that ran in the build must also run when the template is booted at another size', async () => {
    const Dockerfile = 'FROM busybox:1\nCMD test $(nproc) = 1';
    expect((await build('one-cpu', { Dockerfile }, ['--max-cpu=2'])).exitCode).toBe(0);
    const { body } = await world.api('POST', '/sandboxes', { templateID: 'one-cpu', cpuCount: 2 });
    expect(body.message).toContain('the start command failed with exit status 1');
  });

  test('mounts show their content to one command, and leave nothing in a layer', async () => {
    const [bound, temporary, kept] = [marker(), marker(), marker()];
    const Dockerfile = `FROM busybox:1 AS tools
RUN mkdir /out && echo from-stage > /out/a && chown 5:6 /out/a
FROM busybox:1
WORKDIR /app
RUN --mount=target=. --mount=type=tmpfs,target=sub/tmp,size=1m --mount=src=note,target=/new/deep/note,rw \\
    --mount=from=tools,src=/out,target=/t --mount=from=busybox:1,src=/bin,target=/other/bin <<EOF
set -e
sync
echo "saw $(cat /new/deep/note) $(cat /t/a) $(stat -c %u:%g /t/a) $(ls /other/bin/sh) $(echo *)"
touch here 2>/dev/null || echo read-only
echo changed > /new/deep/note
head -c 2000000 /dev/zero > sub/tmp/big 2>/dev/null || echo tmpfs-full
cp temporary /deleted; cp kept /new/kept; sync; rm /deleted
(cd /t; sleep 999 &)
EOF
RUN --network=none echo "alone $(ls /sys/class/net) $(cat /sys/class/net/lo/flags) $(grep -c eth0 /proc/net/dev)"
RUN ls /sys/class/net | grep eth0 && ! pidof sleep`;
    const files = { Dockerfile, bound, temporary, kept, note: 'note', '.dockerignore': 'Dockerfile' };
    const { lines } = await built('mounts', files);
    expect(lines).toEqual(
      expect.arrayContaining([
        'saw note from-stage 5:6 /other/bin/sh bound kept note sub temporary',
        'read-only',
        'tmpfs-full',
        'alone lo 0x9 0',
      ]),
    );
    expect(await linesIn('mounts', 'find /app /new; ls -d /t /other /dev/.aenv-scratch 2>/dev/null; true')).toEqual([
      '/app',
      '/new',
      '/new/kept',
    ]);
    // The search can see into layers.
    expect(await filesWith(world.server.home, kept)).toContainEqual(expect.stringContaining('/store/layers/'));
    expect((await filesWith(world.server.home, bound, temporary)).filter((path) => path.includes('/layers/'))).toEqual(
      [],
    );
  });

  test('a cache mount passes between steps and builds, also from one that fails', async () => {
    const cache = '--mount=type=cache,target=/var/cache/x,uid=7,mode=0700';
    const Dockerfile = `FROM busybox:1\nARG WORD\nUSER 7
RUN ${cache} cd /var/cache/x && touch $WORD && head -c 18 /dev/urandom | base64 | tee -a made | sed 's/^/made /' \\
    && sync && test $WORD != bad
RUN ${cache},ro cd /var/cache/x && echo has * $(stat -c '%u %a' .) && ! touch more`;
    const withWord = (word, ...args) => ['cached', { Dockerfile }, ['--build-arg', `WORD=${word}`, ...args]];
    expect((await build(...withWord('bad'))).exitCode).toBe(1);
    const { lines } = await built(...withWord('good'));
    expect(lines).toContain('has bad good made 7 700');
    const holders = await filesWith(
      world.server.home,
      lines.find((line) => line.startsWith('made ')).slice('made '.length),
    );
    expect(holders).toContainEqual(expect.stringContaining('/uploads/'));
    expect(holders.filter((path) => path.includes('/layers/'))).toEqual([]);
    expect(await linesIn('cached', 'test -e /var/cache/x || echo absent')).toEqual(['absent']);
    expect((await built(...withWord('fresh', '--no-cache'))).lines).toContain('has fresh made 7 700');
  });

  test('a large cache that starts from a stage adds next to nothing to the layers', async () => {
    const layers = join(world.server.home, 'store/layers');
    const storedBytes = () =>
      readdirSync(layers, { recursive: true }).reduce((sum, name) => sum + statSync(join(layers, name)).size, 0);
    const start = 'FROM busybox:1 AS seed\nRUN mkdir /seed && touch /seed/first && ln -s /absent/dir /link\nFROM seed';
    const cache = '--mount=type=cache,id=large,from=seed,src=/seed,target=/link';
    // Both end at a step that fails, so neither stores a memory image.
    const last = 'RUN --mount=type=tmpfs,target=. true';
    const first = await build('large', { Dockerfile: `${start}\n${last}` });
    expect(first.lines.at(-1)).toContain(
      'Dockerfile:4 RUN --mount=type=tmpfs,target=. true: nothing can be mounted at /',
    );
    const before = storedBytes();
    const Dockerfile = `${start}
RUN ${cache} text=$(head -c 12000 /dev/urandom | base64) && for i in $(seq 2000); do echo "$text" > /link/$i; done; sync
RUN ${cache} echo files $(ls /link/ | wc -l) $(ls /link/first)
RUN test ! -e /absent && echo clean\n${last}`;
    const { lines } = await build('large', { Dockerfile });
    expect(lines).toEqual(expect.arrayContaining(['files 2001 /link/first', 'clean']));
    expect(storedBytes() - before).toBeGreaterThan(0);
    expect(storedBytes() - before).toBeLessThan(1 << 20);
  });

  test('a secret reaches its command, and nothing that the server keeps', async () => {
    const [inFile, inVariable, control] = [marker(), marker(), marker()];
    const Dockerfile = `FROM busybox:1\nARG FAIL=0
RUN --mount=type=secret,id=file,uid=3,mode=0440 --mount=type=secret,id=token,env=TOKEN,required \\
    --mount=type=secret,id=optional <<EOF
echo "got $(cat /run/secrets/file) $TOKEN $(stat -c '%u %a' /run/secrets/*)"
cp /run/secrets/file /copy; echo ${control} > /control; sync; rm /copy
(cat /run/secrets/file; echo $TOKEN) | rev > /reversed
echo "bad $TOKEN" >&2; exit $FAIL
EOF`;
    user.write({ key: `${inFile}\n` });
    const given = ['--secret', 'id=file,src=key', '--secret', 'id=token,env=GIVEN'];
    const missing = await build('secret', { Dockerfile });
    expect(missing.lines.at(-1)).toMatch(/Dockerfile:3 RUN .*the secret "token" is required/);
    const failed = await build('secret', {}, [...given, '--build-arg', 'FAIL=3'], { GIVEN: inVariable });
    expect([failed.exitCode, failed.lines]).toEqual([1, expect.arrayContaining(['bad ****'])]);
    const { lines } = await built('secret', {}, given, { GIVEN: inVariable });
    expect(lines).toContain('got **** **** 3 440');
    const reversed = [inFile, inVariable].map((text) => [...text].reverse().join(''));
    expect(await linesIn('secret', 'cat /reversed; ls -d /run/secrets 2>/dev/null; echo "<$TOKEN>"')).toEqual([
      ...reversed,
      '<>',
    ]);

    const forms = [inFile, inVariable, btoa(`${inFile}\n`), btoa(inVariable)];
    const { builds } = (await world.api('GET', '/templates/secret')).body;
    const histories = await Promise.all(builds.map(({ buildID }) => world.history(buildID)));
    // The snapshot is of another machine than the one that ran the step.
    expect(histories.map(({ boots }) => boots)).toEqual([2, 1, 1]);
    const texts = [world.server.log, ...histories.map(({ text }) => text)];
    expect(forms.filter((form) => texts.some((text) => text.includes(form)))).toEqual([]);
    expect(await filesWith(world.server.home, control)).toContainEqual(expect.stringContaining('/store/layers/'));
    expect(await filesWith(world.server.home, ...forms)).toEqual([]);
    const plans = readdirSync(join(world.server.home, 'store/build-plans'), { recursive: true });
    expect(plans.filter((name) => name.endsWith('.secrets.json'))).toEqual([]);

    expect((await built('secret', {}, given, { GIVEN: 'another' })).log).toContain('CACHED Dockerfile:3');
  });

  test('COPY --parents and --exclude choose from a stage, and ONBUILD runs after FROM', async () => {
    const OnBuild = ['COPY --parents src/*/a.txt /context/', 'RUN echo image > /order'];
    const parent = await world.registry.push('triggers:1', image([world.busybox], { OnBuild }));
    const Dockerfile = `FROM ${parent} AS one
ONBUILD RUN echo stage >> /order
RUN mkdir -p /s/x/y /s/z /tmp/t && touch /s/a.md /s/b /s/x/c.md /s/x/y/d /tmp/t/e && ln /s/a.md /s/link \\
    && chown 4:4 /s/x /s/z && chmod 700 /tmp
FROM one AS two
FROM busybox:1
COPY --from=two /order /context /o/
COPY --from=two --exclude=*.md --exclude=x/y /s /o/excluded
COPY --from=two --parents /s/./**/*.md /s/x/y /o/parents/
COPY --from=two --parents /tmp/t/e /`;
    await built('chosen', { Dockerfile, 'src/p/a.txt': '', 'src/p/b.txt': '' });
    const script = "cd /o; cat order; find * -type f | sort; stat -c '%u %a' excluded/z parents/x /tmp /tmp/t/e";
    expect(await linesIn('chosen', script)).toEqual([
      ...['image', 'stage', 'excluded/b', 'excluded/link', 'excluded/x/c.md', 'order'],
      ...['parents/a.md', 'parents/s/x/y/d', 'parents/x/c.md', 'src/p/a.txt'],
      ...['4 755', '4 755', '0 1777', '0 644'],
    ]);
  });
}
