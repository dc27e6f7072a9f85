import { mkdtemp, readFile } from 'node:fs/promises';
import { join } from 'node:path';
import * as fc from 'fast-check';
import { beforeAll, expect, test } from 'vitest';
import { MIB } from '../../../../domain/manifest.ts';
import { ArchiveSource } from '../../../../host/images/index.ts';
import { readAt, writeAt } from '../../../support/blocks.ts';
import { charDevice, directory, file, hardLink, image, layer, symlink, whiteout } from '../../../support/images.ts';
import { sized } from '../../../support/size.ts';
import { changeTree, CREATED_AT, debugfs, describeTree, tool } from './rig.ts';

const SEED = Number(process.env.AENV_TEST_SEED ?? 1);
const MAKING = 'file file file folder folder symlink fifo device sparse link link xattr chown chmod'.split(' ');
const CHANGING = [...MAKING, ...'unlink overwrite overwrite remove remove empty move move touch unxattr'.split(' ')];

const changes = (actions, minLength) => {
  const number = fc.noBias(fc.nat(1000));
  return fc.array(fc.tuple(fc.noBias(fc.constantFrom(...actions)), number, number, number), {
    minLength,
    maxLength: 60,
    size: 'max',
  });
};

const SOURCE = [
  ...['etc', 'keep', 'docs', 'was-folder'].map((path) => directory(path)),
  file('etc/passwd', 'root:x:0:0::/root:/bin/sh\napp:x:7:7::/srv/app:/bin/sh\n'),
  ...['keep/a', 'keep/b', 'docs/a', 'docs/b', 'was-folder/a', 'was-file', 'big'].map((path) =>
    file(path, path.repeat(3000)),
  ),
  file('one', 'linked'),
  hardLink('two', 'one'),
  symlink('link', 'keep'),
];

export function files(rig) {
  let source;
  beforeAll(async () => void (source = await rig.pull(image([layer(SOURCE)]))));

  test('any changes to any tree come out of another unpacker as they were, on the layers or without', async () => {
    const property = fc.asyncProperty(changes(MAKING, 30), changes(CHANGING, 1), async (before, after) => {
      const root = await mkdtemp(join(rig.disks.folder, 'tree-'));
      await changeTree(root, before);
      const flags = ['--format=posix', '--xattrs', '--xattrs-include=*', '--numeric-owner'];
      await tool('tar', ['--create', ...flags, '--file', `${root}.tar`, '--directory', root, '.']);
      const pulled = await rig.pull(image([layer(await readFile(`${root}.tar`))]));
      await changeTree(root, after);
      // A new file system, in which no inode or block is where it was.
      const format = (disk) =>
        tool('mke2fs', ['-qF', '-text4', '-b4096', '-I256', '-Jsize=4', '-Enodiscard', '-d', root, disk]);
      for (const origin of [pulled.origin, undefined]) {
        const archive = await rig.archive(await rig.snapshot({ ...pulled, origin }, [format]));
        expect(archive.sourceLayers).toBe(origin ? 1 : 0);
        expect(await describeTree(await archive.unpack())).toEqual(await describeTree(root));
      }
    });
    await fc.assert(property, { seed: SEED, numRuns: sized(4, 100), endOnFailure: true });
  }, 1_800_000);

  test('the layer has only what changed, with whiteouts first, and is the same each time', async () => {
    const snapshot = await rig.snapshot(source, [
      [
        ...['keep/b', 'docs/a', 'docs/b'].map(whiteout),
        file('docs/new'),
        file('was-folder', 'now a file', { mtime: '1700000000.000000001' }),
        directory('was-file'),
        hardLink('three', 'one'),
      ],
    ]);
    const archive = await rig.archive(snapshot);
    expect(await archive.names()).toEqual([
      ...['docs/', 'docs/.wh..wh..opq', 'docs/new', 'keep/', 'keep/.wh.b'],
      ...['one', 'three', 'two', 'was-file/', 'was-folder'],
    ]);
    expect(await describeTree(await archive.unpack())).toMatchObject({
      '/was-folder': { time: '1700000000000000001' },
      '/two': { sameAs: '/one' },
    });
    expect((await rig.archive(snapshot)).archive.digest).toBe(archive.archive.digest);
    expect(await (await rig.archive(await rig.snapshot(source))).names()).toEqual([]);
  });

  test('a write that leaves its inode as it was is found', async () => {
    async function overwrite(disk) {
      const { stdout: block } = await tool('debugfs', ['-R', 'bmap big 1', disk]);
      await writeAt(disk, Number(block) * 4096, 'changed');
    }
    const archive = await rig.archive(await rig.snapshot(source, [overwrite]));
    expect(await archive.names()).toEqual(['big']);
    expect(String(await readAt(join(await archive.unpack(), 'big'), 4096, 7))).toBe('changed');
  });

  test('aenv pulls the archive as the same files', async () => {
    const capability = { 'security.capability': Buffer.from('0100000200040000000000000000000000000000', 'hex') };
    const added = [file(Buffer.alloc(200, 0xfe), 'x', { uid: 2 ** 31, xattrs: capability }), charDevice('null', 1, 3)];
    const first = await rig.archive(await rig.snapshot(source, [[...added, whiteout('docs')]]));
    const archive = new ArchiveSource({ readRange: (offset, length) => readAt(first.path, offset, length) });
    const { name, layers } = await archive.resolve();
    const blobs = layers.map(async (it) => ({
      ...it,
      bytes: Buffer.concat(await Array.fromAsync(archive.streamBlob(it))),
    }));
    const again = await rig.archive(await rig.snapshot({ stack: await rig.disks.convert(await Promise.all(blobs)) }));
    expect([name, again.layers]).toEqual(['localhost/app:1', 1]);
    expect(await describeTree(await again.unpack())).toEqual(await describeTree(await first.unpack()));
  });

  test('a file of over 8 GiB keeps its size, and what follows it', { tags: ['full'], timeout: 1_800_000 }, async () => {
    const size = 8 * 1024 * MIB + 1;
    const archive = await rig.archive(
      await rig.snapshot(source, [[file('z', 'after')], debugfs(`sif big size ${size}`)]),
    );
    const path = join(rig.disks.folder, 'top.tar.gz');
    const top = archive.manifest.layers.at(-1).digest.replace(':', '/');
    await tool('tar', ['--extract', '--to-stdout', '--file', archive.path, `blobs/${top}`], { stdout: { file: path } });
    const { stdout } = await tool('tar', ['--list', '--verbose', '--file', path], { lines: true });
    expect(stdout).toEqual([expect.stringMatching(` ${size} .* big$`), expect.stringMatching(' 5 .* z$')]);
  });

  test('what a layer cannot hold is left out and named, and hides nothing', async () => {
    const odd = debugfs('mkdir .wh.etc', 'mknod gone c 0 0', 'sif big mode 0140644');
    const archive = await rig.archive(await rig.snapshot(source, [odd]));
    expect(await archive.names()).toEqual(['.wh.big']);
    for (const path of ['/.wh.etc', '/gone', '/big'])
      expect(archive.notes).toEqual([expect.stringContaining(`"${path}"`)]);
  });

  test.for([
    ['a folder that holds itself', debugfs('ln /keep /keep/again'), /file system is damaged, at "keep\/again"/],
    ['a name with a slash', rename('was-file', '../../xy'), /file system is damaged/],
    ['a link longer than any path', debugfs('sif link size 100000'), /file system is damaged, at "link"/],
    ['a journal that was never replayed', debugfs('feature needs_recovery'), /did not flush its file system/],
    ['a hole of 15 TiB', debugfs(`sif big size ${15 * 2 ** 40}`), /limit of 102400 MiB, holes included.* at "big"/],
    [
      'no file system',
      (disk) => writeAt(disk, 1024, Buffer.alloc(1024, 1)),
      /cannot be exported: the file system reported/,
    ],
  ])('a disk with %s is refused', async ([, change, message]) => {
    await expect(rig.archive(await rig.snapshot(source, [change]))).rejects.toThrow(message);
  });

  test('an attached drive stays out, and is named', async () => {
    const drive = { id: 'data', mountPath: '/mnt/data', readOnly: true, diskMiB: 512, image: 'data' };
    const archive = await rig.archive(await rig.snapshot(source, [[directory('mnt/data')]], {}, [drive]));
    expect([await archive.names(), archive.notes]).toEqual([
      ['mnt/', 'mnt/data/'],
      [expect.stringContaining('"/mnt/data"')],
    ]);
  });

  test('too many entries, or an archive past the quota, are refused', async () => {
    const snapshot = await rig.snapshot(source, [['a', 'b', 'c'].map((name) => file(name))]);
    await expect(rig.archive(snapshot, { limits: { maxEntries: 2 } })).rejects.toThrow('limit of 2 entries');
    await expect(rig.archive(snapshot, { maxBytes: 100 })).rejects.toThrow('max-stored');
  });

  test('it reports its progress, and stops when it is cancelled', async () => {
    const [stop, phases] = [new AbortController(), []];
    function report(progress) {
      phases.push(progress.phase);
      if (progress.totalBytes > 2 ** 36) stop.abort(new Error('cancelled'));
    }
    const snapshot = await rig.snapshot(source, [debugfs(`sif big size ${2 ** 36}`)]);
    await expect(rig.archive(snapshot, { report, signal: stop.signal })).rejects.toThrow('cancelled');
    expect([...new Set(phases)]).toEqual(['waiting', 'preparing', 'packing']);
  });

  test("the config has the image's settings and its builds' variables, and not the sandbox's", async () => {
    const seal = (value) => rig.secret.encrypt(value);
    const settings = {
      entrypoint: ['run'],
      cmd: [],
      exposedPorts: ['80/tcp', '53-54/udp'],
      volumes: ['/v'],
      labels: { a: 'b' },
    };
    const guest = {
      ...{ user: 'app:7', workdir: undefined, env: { A: 'image', B: 'image' }, sealedSettings: seal(settings) },
      ...{ sealedEnv: seal({ A: 'sandbox', B: 'build', KEY: 'secret' }), sealedBuildEnv: seal({ B: 'build' }) },
    };
    const { config } = await rig.archive(await rig.snapshot(source, [], guest));
    expect(config).toMatchObject({ created: CREATED_AT, history: [{}, { created: CREATED_AT }] });
    expect(config.config).toEqual({
      ...{ User: 'app:7', WorkingDir: '/srv/app', Env: ['A=image', 'B=build'], Entrypoint: ['run'] },
      ...{ ExposedPorts: { '80/tcp': {}, '53/udp': {}, '54/udp': {} }, Volumes: { '/v': {} }, Labels: { a: 'b' } },
    });

    // As release 0.1.0 wrote it.
    const old = { env: guest.env, sealedEnv: guest.sealedEnv, origin: undefined };
    const archive = await rig.archive(await rig.snapshot(source, [], old));
    expect(archive.config.config).toEqual({ WorkingDir: '/', Env: ['A=image', 'B=image'] });
    expect(archive.notes).toEqual([expect.stringContaining('one layer'), expect.stringContaining('ENV steps')]);
  });
}

/** Edits the root's directory entry, which no tool would do. */
function rename(from, to) {
  return async (disk) => {
    await debugfs('feature -metadata_csum')(disk);
    const offset = Number((await tool('debugfs', ['-R', 'bmap / 0', disk])).stdout) * 4096;
    await writeAt(disk, offset + (await readAt(disk, offset, 4096)).indexOf(from), to);
  };
}
