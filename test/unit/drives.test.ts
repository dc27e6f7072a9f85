import { Command } from 'commander';
import { describe, expect, test } from 'vitest';
import { workOf } from '../../api/templates/plans.ts';
import { driveOption } from '../../cli/client/drives.ts';
import { filesHashesOf } from '../../domain/builds/plan.ts';
import { CreateDrives, MAX_DRIVES, wantedDrive } from '../../domain/drives.ts';
import { layersOf, mapChains, mapWritable } from '../../domain/manifest.ts';
import { describeIssues } from '../../domain/record.ts';
import { exportOf } from '../../host/sandboxes/drives.ts';
import { diffMounts, locate, mountsOf } from '../../host/timeline/mounts.ts';

const source = { image: 'data:1' };
const given = (...drives) => CreateDrives.safeParse(drives.map((drive) => ({ driveID: 'a', source, ...drive })));
const many = (count) => Array.from({ length: count }, (_, at) => ({ driveID: `d${at}` }));

describe('a request', () => {
  test('gets the defaults, and its paths in one spelling', () => {
    const { data } = given(
      { readOnly: null, mountPath: null, subPath: './' },
      { driveID: 'b c', readOnly: false, mountPath: '//srv/./x..y/', subPath: 'one//two/', diskSizeMB: 2048 },
      { driveID: 'd', mountPath: '/running' },
    );
    expect(data.map(wantedDrive)).toEqual([
      { id: 'a', readOnly: true, mountPath: '/mnt/a' },
      { id: 'b c', readOnly: false, mountPath: '/srv/x..y', subPath: 'one/two', diskMiB: 2048 },
      { id: 'd', readOnly: true, mountPath: '/running' },
    ]);
    expect(given(...many(MAX_DRIVES)).success).toBe(true);
  });

  const BARRED = ['a b', 'a,b', 'a:b', 'a/../b', '..', 'a\nb', 'a\0b', '\ud800', 'x'.repeat(513)];
  test.each([
    ...['', ' ', 'a/b', 'a\0', 'x'.repeat(129)].map((driveID) => ['0.driveID', [{ driveID, mountPath: '/a' }]]),
    ...['..', '.', 'a b', 'a:b'].map((driveID) => ['0.mountPath: is needed', [{ driveID }]]),
    ...['', 'a', '/', '//.', '/proc', '/sys/x', '//dev/.aenv', '/./run/', ...BARRED.map((path) => `/${path}`)].map(
      (mountPath) => ['0.mountPath', [{ mountPath }]],
    ),
    ...['', '/a', ...BARRED].map((subPath) => ['0.subPath', [{ subPath }]]),
    ...[0, 1000, 1536, -1024, 2 ** 21].map((diskSizeMB) => ['0.diskSizeMB', [{ diskSizeMB }]]),
    ['0.source', [{ source: undefined }]],
    ['0.source.image', [{ source: { image: '' } }]],
    ['subpath', [{ subpath: 'public' }]],
    ['1.driveID: must be unique', [{}, { mountPath: '/b' }]],
    ['1.mountPath: must be unique', [{}, { driveID: 'b', mountPath: '/mnt//a/' }]],
    ['24', many(MAX_DRIVES + 1)],
  ])('is refused with %s: %j', (message, drives) => {
    expect(describeIssues(given(...drives).error)).toContain(message);
  });

  test('is what --drive says', () => {
    const parse = (...texts) =>
      new Command()
        .exitOverride()
        .configureOutput({ writeErr: () => undefined })
        .addOption(driveOption())
        .parse(
          texts.flatMap((text) => ['--drive', text]),
          { from: 'user' },
        )
        .opts().drive;
    expect(parse('a=host:5000/data:1', 'b=scratch,rw,path=/b,subpath=c,size=2048')).toEqual([
      { driveID: 'a', source: { image: 'host:5000/data:1' } },
      { driveID: 'b', source: { image: 'scratch' }, readOnly: false, mountPath: '/b', subPath: 'c', diskSizeMB: 2048 },
    ]);
    for (const text of ['data:1', 'a=', 'a=b,writable', 'a=b,size=big']) expect(() => parse(text)).toThrow('invalid');
  });
});

describe("a build's drives", () => {
  const build = { snapshot: { id: 'parent', host: 'host' }, resources: { drives: [{ id: 'a' }] } };
  const visible = { resolve: async () => ({ build }) };
  const drivesOf = async (body) => (await workOf(body, visible)).drives;
  const stages = (...sources) => ({ stages: sources.map((from) => ({ from, steps: [] })) });

  test("are its parent's, unless it gives a list or its last stage has another origin", async () => {
    expect(await drivesOf({ fromTemplate: 'parent' })).toBe('inherited');
    expect(await drivesOf(stages({ template: 'parent' }, { stage: 0 }))).toBe('inherited');
    expect(await drivesOf(stages({ template: 'parent' }, { image: 'other' }))).toBeUndefined();
    expect(await drivesOf({ fromTemplate: 'parent', attachedDrives: [] })).toBeUndefined();
    expect(await drivesOf({ fromTemplate: 'parent', attachedDrives: [{ driveID: 'b', source }] })).toMatchObject([
      { id: 'b', from: source },
    ]);
  });

  test('need their uploads, and names that are images', async () => {
    const withSource = (from) => workOf({ attachedDrives: [{ driveID: 'a', source: from }] }, visible);
    expect(filesHashesOf(await withSource({ archive: 'a'.repeat(64) }))).toEqual(['a'.repeat(64)]);
    await expect(withSource({ image: 'Not An Image' })).rejects.toThrow('is not an image name');
  });
});

const chain = (...ids) => ids.map((id) => ({ id }));
const MACHINE = {
  resources: {
    diskMiB: 1,
    drives: [
      { id: 'inner', readOnly: false, mountPath: '/data/out', subPath: 'results', diskMiB: 2 },
      { id: 'outer', readOnly: true, mountPath: '/data', diskMiB: 3 },
    ],
  },
  disk: chain('root'),
  drives: [chain('inner'), chain('outer')],
};

describe('layers', () => {
  test("of every drive are a manifest's, and only those of writable ones grow", async () => {
    expect(layersOf(MACHINE)).toEqual(chain('root', 'inner', 'outer'));
    const renamed = await mapChains(MACHINE, async ([{ id }]) => chain(`${id}2`));
    expect(layersOf(renamed)).toEqual(chain('root2', 'inner2', 'outer2'));
    expect(mapWritable(MACHINE, (layers) => [...layers, { id: 'top' }])).toEqual({
      disk: chain('root', 'top'),
      drives: [chain('inner', 'top'), chain('outer')],
    });
  });

  test('are one export for all machines only if they are read-only and all the same', () => {
    const drive = { index: 0, readOnly: true, diskMiB: 1, layers: chain('a', 'top') };
    expect(exportOf('one', drive)).toBe(exportOf('two', { ...drive, index: 1 }));
    expect(exportOf('one', drive)).not.toBe(exportOf('one', { ...drive, layers: chain('b', 'top') }));
    expect(exportOf('one', { ...drive, readOnly: false })).not.toBe(exportOf('two', { ...drive, readOnly: false }));
  });
});

describe('a path', () => {
  const mounts = mountsOf(MACHINE);
  const LINKS = { 'root /set': 'data/train', 'outer /up': '../etc', 'inner /results/in': '/set', 'root /loop': 'loop' };
  async function firstLink({ layers: [{ id }] }, path) {
    const names = path.split('/');
    const length = names.findIndex((_, at) => LINKS[`${id} ${names.slice(0, at + 1).join('/')}`]) + 1;
    if (length > 0) return { left: names.length - length, target: LINKS[`${id} ${names.slice(0, length).join('/')}`] };
  }

  test.each([
    ['/database/x', 'root /database/x'],
    ['/data/x', 'outer /x'],
    ['/data/out/x', 'inner /results/x'],
    ['/data/out/../../x', 'root /x'],
    ['/set/a/b', 'outer /train/a/b'],
    ['/data/up/passwd', 'root /etc/passwd'],
    ['/data/out/in/a', 'outer /train/a'],
  ])('%s leads to %s', async (path, place) => {
    const found = await locate(mounts, path, firstLink);
    expect(`${found.stack.layers[0].id} ${found.path}`).toBe(place);
  });

  test('with a loop of links is refused', async () => {
    await expect(locate(mounts, '/loop', firstLink)).rejects.toThrow('loop of symbolic links');
  });

  test('is in a diff under its name in the guest, unless a drive covers it', async () => {
    const CHANGED = [
      ['/a', '/data/covered', '/data.txt', '/z'],
      ['/outside', '/results/deep/b', '/results/c'],
    ];
    const compare = async (index, under) => ({
      changes: CHANGED[index].filter((path) => path.startsWith(under)).map((path) => ({ path })),
      truncated: false,
    });
    const pathsUnder = async (path) => (await diffMounts(mounts, path, compare)).changes.map((change) => change.path);
    expect(await pathsUnder('/')).toEqual(['/a', '/data/out/c', '/data/out/deep/b', '/data.txt', '/z']);
    expect(await pathsUnder('/data/')).toEqual(['/data/out/c', '/data/out/deep/b']);
    expect(await pathsUnder('/data/out/deep')).toEqual(['/data/out/deep/b']);
    expect(await pathsUnder('/data/other')).toEqual([]);
  });
});
