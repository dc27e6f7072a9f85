import { readFileSync } from 'node:fs';
import { gzipSync } from 'node:zlib';
import { Sandbox, Volume } from 'e2b';
import { expect, test } from 'vitest';
import { busyboxProgram } from '../../support/image-systems.ts';
import { directory, dockerArchive, file, image, layer, symlink, tar } from '../../support/images.ts';

const sh = (label, command, buildArgs) => ({ type: 'RUN', label, argv: ['/bin/sh', '-c', command], buildArgs });
const copy = (from, sources, dest, more) => ({ type: 'COPY', label: `COPY ${dest}`, from, sources, dest, ...more });

export function dockerBuilds(world) {
  test('inspecting an image gives its digest and settings', async () => {
    const app = image([world.busybox], {
      Env: ['A=b'],
      Entrypoint: ['sh'],
      Cmd: ['-c', 'true'],
      Shell: ['ash', '-c'],
      OnBuild: ['RUN make'],
    });
    const name = await world.registry.push('inspected:1', app);
    const { body } = await world.api('POST', '/images/inspect', { image: name });
    expect(body).toEqual({
      image: `${name}@${app.digest}`,
      env: { A: 'b' },
      entrypoint: ['sh'],
      cmd: ['-c', 'true'],
      shell: ['ash', '-c'],
      onBuild: ['RUN make'],
    });
    expect((await world.api('POST', '/images/inspect', { image: `${name}0` })).status).toBe(404);
  });

  test('start and ready commands that are argument lists need no shell', { tags: ['full'] }, async () => {
    const program = file('busybox', readFileSync(await busyboxProgram()), { mode: 0o755 });
    const name = await world.registry.push('distroless:1', image([layer([program])]));
    const build = await world.submit('distroless', {
      stages: [{ from: { image: name }, steps: [] }],
      startCmd: ['/busybox', 'mkdir', '/a $b'],
      readyCmd: ['/busybox', 'mv', '/a $b', '/ready'],
    });
    expect(await build.ended()).toMatchObject({ status: 'ready' });
    const sbx = await Sandbox.create('distroless');
    expect(await sbx.files.exists('/ready')).toBe(true);
    await sbx.kill();
  });

  test('an image with no programs at all mounts a volume', { tags: ['full'] }, async () => {
    const name = await world.registry.push('bare:1', image([layer([file('only', 'data')])]));
    const build = await world.submit('bare', { stages: [{ from: { image: name }, steps: [] }] });
    expect(await build.ended()).toMatchObject({ status: 'ready' });
    process.env.E2B_VOLUME_API_URL = world.server.url;
    const volume = await Volume.create('bare');
    await volume.writeFile('/in', 'from the API');

    const sbx = await Sandbox.create('bare', { volumeMounts: { '/mnt/data': volume } });
    expect(await sbx.files.read('/mnt/data/in')).toBe('from the API');
    await sbx.files.write('/mnt/data/out', 'from the guest', { user: 'root' });
    expect(await volume.readFile('/out')).toBe('from the guest');
    await sbx.kill();
  });

  test(
    'stages build on an uploaded archive and copy into an image with no shell, where files still work',
    { tags: ['full'] },
    async () => {
      const archive = await world.upload(dockerArchive({ 'saved:1': image([world.busybox], { WorkingDir: '/src' }) }));
      const filesHash = await world.upload(
        gzipSync(
          tar([
            file('late/same', 'late'),
            directory('early', { mode: 0o700 }),
            file('early/same', 'early', { uid: 501 }),
            file('early/run', 'x', { mode: 0o755 }),
            symlink('early/link', 'same'),
            file('single', 'single'),
          ]),
        ),
      );
      const made =
        'mkdir -p /out/dir; echo $ARG $WHO $PWD > /out/.a.txt; cp same /out/b.txt; touch /out/c.md /out/dir/d';
      const stages = [
        {
          from: { archive },
          steps: [
            { type: 'ENV', label: 'Dockerfile:2 ENV WHO=private-value', variables: { WHO: 'private-value' } },
            copy({ filesHash }, ['early', 'late'], './'),
            sh('make', `${made}; chown 7:8 /out/dir/d; (sleep 999 &)`, { ARG: 'argument', WHO: 'loses' }),
          ],
        },
        { from: { image: 'never/pulled' }, steps: [] },
        { from: { stage: 0 }, steps: [sh('after', 'echo "arg=$ARG sleeping=$(pidof sleep)" > /out/after')] },
        {
          from: { image: 'scratch' },
          steps: [
            { type: 'WORKDIR', label: 'WORKDIR', path: 'app' },
            copy({ stage: 2 }, ['/out/*.txt', 'out/after'], 'texts/'),
            copy({ stage: 2 }, ['/out/dir'], '/kept'),
            copy({ stage: 2 }, ['/src'], '.'),
            copy({ filesHash }, ['single'], 'renamed', { owner: '12', mode: 0o400 }),
            { type: 'USER', label: 'USER', user: '12' },
          ],
        },
      ];
      const build = await world.submit('staged', { stages }, { diskSizeMB: 512 });
      expect(await build.ended()).toMatchObject({ status: 'ready' });

      const sbx = await Sandbox.create('staged');
      const listed = async (path) =>
        (await sbx.files.list(path)).map(
          ({ name, owner, group, mode }) => `${name} ${owner}:${group} ${mode.toString(8)}`,
        );
      expect((await sbx.files.list('/app/texts')).map(({ name }) => name)).toEqual(['.a.txt', 'after', 'b.txt']);
      expect(await sbx.files.read('/app/texts/.a.txt')).toBe('argument private-value /src\n');
      expect(await sbx.files.read('/app/texts/after')).toBe('arg= sleeping=\n');
      expect(await sbx.files.read('/app/link')).toBe('late');
      expect(await listed('/kept')).toEqual(['d 7:8 644']);
      expect(await listed('/app')).toEqual(
        expect.arrayContaining(['renamed 12:12 400', 'run 0:0 755', 'same 0:0 644']),
      );
      await expect(sbx.commands.run('true')).rejects.toThrow('has no shell');
      await sbx.kill();

      const { boots, summaries, text } = await world.history(build.buildID);
      // One for each stage with steps: the first has left a process behind, so the next does not get its machine.
      expect(boots).toBe(3);
      expect(summaries).toContain('Dockerfile:2 ENV WHO');
      expect(text).not.toContain('private-value');
    },
  );
}
