// Attached drives on real machines. test/simulation/drives.test.ts has the crashes, moves and merges.
import { createHash, randomBytes } from 'node:crypto';
import { globSync, readFileSync } from 'node:fs';
import { join } from 'node:path';
import { Sandbox } from 'e2b';
import { afterAll, afterEach, beforeAll, describe, expect, onTestFinished, test } from 'vitest';
import { MAX_DRIVES } from '../../domain/drives.ts';
import { MIB } from '../../domain/manifest.ts';
import { keys } from '../../store/keys.ts';
import { buildOf, storeOf } from '../support/catalog.ts';
import { buildWithDrives, smallImage, templateWithDrive } from '../support/drives.ts';
import { HUB, TestFleet } from '../support/fleet.ts';
import { DOCKER_PATH } from '../support/image-systems.ts';
import { directory, file, image, layer, ociArchive, symlink, whiteout } from '../support/images.ts';
import { REGISTRY_LOGIN, startRegistry } from '../support/registry.ts';
import { startS3Proxy } from '../support/s3-proxy.ts';
import { S3_MISSING } from '../support/s3.ts';
import { eventually, output, WITH_POOL } from '../support/server.ts';
import { LONG_LIVED, times } from '../support/size.ts';
import { systemdLayer } from '../support/systemd-image.ts';
import { addTeam } from '../support/teams.ts';
import { User } from './cli-user.ts';
import { SMALL, World } from './templates/world.ts';

const SLOW = { tags: ['full'], timeout: 600_000 };

const DATA = image([
  layer([directory('train'), file('train/set', 'rows\n'), file('answers', 'hidden\n'), file('old')]),
  layer([whiteout('old'), symlink('name', '/etc/hostname'), symlink('latest', 'train')]),
]);
const DRIVES = [
  { driveID: 'data', source: { image: 'data:1' } },
  { driveID: 'part', source: { image: 'data:1' }, mountPath: '/work/in', subPath: 'train' },
  { driveID: 'work', source: { image: 'scratch' }, mountPath: '/work', readOnly: false, diskSizeMB: 1024 },
];
const from = (name) => ({ stages: [{ from: { image: name }, steps: [] }], size: SMALL });

/** What the block daemon has open. */
const driveExportsOf = ({ home }) =>
  globSync(join(home, 'host/blockd/exports/*/export.json'))
    .flatMap((path) => {
      try {
        return JSON.parse(readFileSync(path, 'utf8'));
      } catch {
        return []; // It is just being opened or closed.
      }
    })
    .filter(({ name }) => name.includes('drive'));

describe('on one server,', () => {
  const world = new World();
  beforeAll(async () => {
    await world.start();
    await world.registry.push('library/data:1', DATA);
  });
  afterEach(async () => {
    for (const { sandboxId } of await Sandbox.list().nextItems()) await Sandbox.kill(sandboxId);
  });
  afterAll(() => world.stop());

  const cold = (more) => world.cold({ image: 'busybox:1', attachedDrives: DRIVES, timeout: 3_600, ...more });
  const call = (method, { sandboxId }, path, body) => world.api(method, `/sandboxes/${sandboxId}${path}`, body);
  const write = (sandbox, text) => output(sandbox, `echo ${text} > /work/note`);
  const expectNote = async (sandbox, text) =>
    expect(await output(sandbox, 'cat /work/in/set /work/note')).toBe(`rows\n${text}`);
  async function reboot(sandbox) {
    expect((await call('POST', sandbox, '/pause', { memory: false })).status).toBe(204);
    return sandbox.connect(LONG_LIVED);
  }
  async function built(name, plan, client = world) {
    const { status, reason } = await buildWithDrives(client, name, plan);
    expect([status, reason]).toEqual(['ready', undefined]);
  }

  test('a sandbox from an image has its drives, and shares the read-only ones, which it cannot write', async () => {
    const [sandbox, other] = [await cold(), await cold()];
    expect(await output(sandbox, 'ls /mnt/data /work/in')).toBe(
      '/mnt/data:\nanswers\nlatest\nname\ntrain\n\n/work/in:\nset',
    );
    expect(await output(sandbox, 'cat /sys/block/vde/size')).toBe(String(2 * 1024 * 1024));
    for (const command of [
      'touch /mnt/data/new',
      'mount -o remount,rw /work/in; touch /work/in/new',
      'echo > /dev/vdc',
    ])
      await expect(sandbox.commands.run(command), command).rejects.toMatchObject({ exitCode: 1 });
    await sandbox.files.write('/work/note', 'mine');
    await expectNote(sandbox, 'mine');
    expect(await other.files.exists('/work/note')).toBe(false);
    expect(
      driveExportsOf(world.server)
        .map(({ kind }) => kind)
        .sort(),
    ).toEqual(['disk', 'disk', 'memory']);

    const [{ body }, { templateId }] = [await call('GET', sandbox, ''), await other.getInfo()];
    const source = { image: `docker.io/library/data:1@${DATA.digest}` };
    const small = expect.toSatisfy((mib) => mib < 256);
    expect(body.attachedDrives).toEqual([
      { driveID: 'data', source, readOnly: true, mountPath: '/mnt/data', diskSizeMB: small },
      { ...DRIVES[1], source, readOnly: true, diskSizeMB: small },
      DRIVES[2],
    ]);
    expect(body.templateID).toBe(templateId);
  });

  test('a snapshot, a fork, a rollback and both pauses keep a writable drive, with what was not yet flushed', async () => {
    const sandbox = await cold();
    await write(sandbox, 'first');
    const { snapshotId } = await sandbox.createSnapshot();
    await write(sandbox, 'second');
    const [fork] = await sandbox.fork();
    await sandbox.pause();
    await write(await sandbox.connect(), 'third');
    await expectNote(await reboot(sandbox), 'third');
    await expectNote(fork, 'second');
    expect((await call('POST', fork, '/rollback', { snapshotID: snapshotId })).status).toBe(200);
    await expectNote(fork, 'first');
    await Promise.all([sandbox.kill(), fork.kill()]);
    await expect.poll(() => driveExportsOf(world.server)).toEqual([]);
  });

  test('diffs and files at a step cover drives, and links between them', SLOW, async () => {
    const sandbox = await cold({ metadata: { 'aenv.checkpoints': 'true' } });
    await output(sandbox, 'echo one > /work/note; ln -s /mnt/data/latest /set; ln -s ../set /work/link');
    await write(sandbox, 'two');
    const diff = async (query) => (await call('GET', sandbox, `/diff?${query}`)).body.changes;
    expect((await diff('')).map(({ path }) => path)).toEqual(['/set', '/work/link', '/work/note']);
    expect(await diff('from=1&to=2&text=true&path=/work')).toEqual([
      { path: '/work/note', change: 'modified', size: 4, text: { before: 'one\n', after: 'two\n' } },
    ]);
    async function read(path) {
      const url = `${world.server.url}/sandboxes/${sandbox.sandboxId}/steps/1/files?path=${path}`;
      const answer = await fetch(url, { headers: { 'x-api-key': world.server.env.E2B_API_KEY } });
      return answer.ok ? (await answer.text()).trim() : answer.status;
    }
    const paths = ['/work/note', '/work/in/set', '/work/link/set', '/mnt/data/name', '/work/in/answers'];
    const found = [];
    for (const path of paths) found.push(await read(path));
    expect(found).toEqual(['one', 'rows', 'rows', sandbox.sandboxId, 404]);
    await expectNote(await Sandbox.create(`${sandbox.sandboxId}@1`), 'one');
  });

  test('a snapshot without memory has the root disk and a drive from one instant', SLOW, async () => {
    const sandbox = await cold();
    const count = 'while :; do echo >> /count; echo >> /work/count; done';
    await sandbox.commands.run(count, { background: true, timeoutMs: 0 });
    await eventually(() => sandbox.files.exists('/work/count'));
    expect((await call('POST', sandbox, '/snapshots', { name: 'instant', memory: false })).status).toBe(201);
    const sizesIn = async (guest) => (await output(guest, 'stat -c %s /count /work/count')).split('\n').map(Number);
    const [onRoot, onDrive] = await sizesIn(await Sandbox.create('instant'));
    expect(onDrive).toBeGreaterThan(0);
    expect([0, 1]).toContain(onRoot - onDrive);
    await expect.poll(async () => (await sizesIn(sandbox))[1]).toBeGreaterThan(onDrive);
  });

  test("a sandbox keeps them through a worker's crash and the block daemon's", SLOW, async () => {
    const { server } = world;
    const sandbox = await cold();
    await write(sandbox, 'before');
    await server.stop('SIGKILL');
    await server.start();
    const daemon = () => server.processes().find(({ command }) => command.includes('aenv-blockd serve'))?.pid;
    const killed = daemon();
    process.kill(killed, 'SIGKILL');
    await eventually(() => (daemon() ?? killed) !== killed);
    await output(sandbox, 'echo after >> /work/note; sync; echo 3 > /proc/sys/vm/drop_caches');
    await expectNote(sandbox, 'before\nafter');
    const [fork] = await sandbox.fork();
    await sandbox.kill();
    await expectNote(await reboot(fork), 'before\nafter');
  });

  test('a drive that cannot be made or mounted says why, and never locks a sandbox out', SLOW, async () => {
    for (const [drive, message] of [
      [{ source: { image: 'absent:1' } }, 'does not exist'],
      [{ source: { image: 'Not an image' } }, 'is not an image name'],
      [{ subPath: 'answers' }, "it has no folder 'answers'"],
      [{ subPath: 'latest' }, "'latest' is a link to 'train'"],
      [{ mountPath: '/bin/sh/x' }, "'/bin/sh' is a link to 'busybox'"],
    ]) {
      const body = { ...SMALL, image: 'busybox:1', attachedDrives: [{ ...DRIVES[0], ...drive }] };
      const refused = { code: expect.toBeOneOf([400, 404]), message: expect.stringContaining(message) };
      expect((await world.api('POST', '/sandboxes-cold', body)).body).toMatchObject(refused);
    }
    const sandbox = await cold();
    await output(sandbox, 'echo kept > /work/note; umount /mnt/data; rmdir /mnt/data; echo file > /mnt/data');
    await expectNote(await reboot(sandbox), 'kept');
    expect(await sandbox.files.read('/mnt/data')).toBe('file\n');
  });

  test('an image with no tools can have as many as the limit', SLOW, async () => {
    await world.registry.push('library/bare:1', image([layer([file('only')])]));
    const attachedDrives = times(MAX_DRIVES, (at) => ({ ...DRIVES[0], driveID: `d${at}`, readOnly: at % 2 === 0 }));
    const sandbox = await cold({ image: 'bare:1', attachedDrives });
    const last = `/mnt/d${MAX_DRIVES - 1}`;
    await sandbox.files.write(`${last}/note`, 'last');
    await expect(sandbox.files.write('/mnt/d0/note', 'first')).rejects.toThrow('Read-only file system');
    await reboot(sandbox);
    expect(await sandbox.files.read(`${last}/note`)).toBe('last');
    for (const { driveID } of attachedDrives)
      expect(await sandbox.files.read(`/mnt/${driveID}/answers`)).toBe('hidden\n');
    expect(await sandbox.files.exists('/mnt/d1/note')).toBe(false);
  });

  test("systemd's services see them, also after a boot", SLOW, async () => {
    const unit = '[Service]\nType=oneshot\nExecStart=/bin/sh -c "cat /work/in/set >> /work/note"\n';
    const units = 'etc/systemd/system';
    const service = layer([
      file(`${units}/copy.service`, unit),
      symlink(`${units}/multi-user.target.wants/copy.service`, '../copy.service'),
    ]);
    await world.registry.push('library/systemd:1', image([await systemdLayer(), service], { Env: [DOCKER_PATH] }));
    await built('services', { ...from('systemd:1'), init: true, drives: DRIVES });
    const sandbox = await Sandbox.create('services', LONG_LIVED);
    await output(sandbox, 'test $(cat /proc/1/comm) = systemd && echo unflushed >> /work/note');
    await reboot(sandbox);
    await expect.poll(() => sandbox.files.read('/work/note')).toBe('rows\nunflushed\nrows\n');
  });

  test('the CLI gives them to a pull, a build and a start, from registries and archives', SLOW, async () => {
    const user = new User();
    await user.ok('auth', '--url', world.server.url, '--key', world.server.env.E2B_API_KEY);
    user.write({
      'small.tar': ociArchive({ 'small:1': smallImage() }),
      'app/Dockerfile': 'FROM busybox:1\nRUN touch /built',
    });
    const flags = ['--cpu', '1', '--mem', '256', '--drive', 'part=data:1,path=/work/in,subpath=train'];
    const work = [
      '--drive',
      'work=./small.tar,rw,path=/work,size=1024',
      '--start-cmd',
      'cat /work/hello >> /work/note',
    ];
    await user.ok('pull', 'busybox:1', '--name', 'pulled', '--max-mem', '384', ...flags, ...work);
    await user.ok('build', 'app', '--name', 'made', ...flags, ...work);
    await expectNote(await Sandbox.create('made'), 'hello');
    const { body } = await world.api('POST', '/v2/sandboxes', { templateID: 'pulled', memoryMB: 384 });
    await expectNote(await Sandbox.connect(body.sandboxID), 'hello');
    const id = await user.ok('start', '--detach', 'busybox:1', ...flags);
    expect(await user.ok('exec', id, 'cat', '/work/in/set')).toBe('rows');
    expect(await user.refusal('start', '--detach', 'base', '--drive', 'a=data:1')).toContain(
      'cannot be added to a template',
    );
    expect(await user.refusal('pull', 'busybox:1', '--drive', 'a=data:1,path=/proc')).toContain('--drive 0.mountPath');
  });

  test(
    "a team gets a private image as a drive only with its own login, whatever another's build has cached",
    SLOW,
    async () => {
      const guarded = await startRegistry({ auth: 'basic' });
      onTestFinished(() => guarded.stop());
      const name = await guarded.push('private:1', smallImage());
      const [red, blue, green] = [
        await addTeam(world.server, 'red', { privateRegistries: true }),
        await addTeam(world.server, 'blue', { privateRegistries: true }),
        await addTeam(world.server, 'green'),
      ];
      const login = { username: REGISTRY_LOGIN.username, password: REGISTRY_LOGIN.password };
      const plan = (source) => ({ ...from('busybox:1'), drives: [{ driveID: 'private', source }] });
      await built('theirs', plan({ image: name, login }), red);
      const sandbox = await Sandbox.create('theirs', red.options);
      expect(await sandbox.files.read('/mnt/private/hello')).toBe('hello\n');
      const [drive] = (await red.api('GET', `/sandboxes/${sandbox.sandboxId}`)).body.attachedDrives;
      await sandbox.kill();

      const create = { ...SMALL, image: 'busybox:1', attachedDrives: [{ driveID: 'private', source: drive.source }] };
      expect((await blue.api('POST', '/sandboxes-cold', create)).body).toMatchObject({
        code: 404,
        message: expect.stringContaining('has no public private'),
      });
      expect((await buildWithDrives(blue, 'stolen', plan(drive.source))).status).toBe('error');
      expect((await buildWithDrives(green, 'stolen', plan({ image: name, login }))).reason.message).toContain(
        '--private-registries',
      );
    },
  );

  test(
    "a template's drives are in its warm machines, and a volume may lie within one but not cover it",
    SLOW,
    async () => {
      const { server } = world;
      await server.stop();
      Object.assign(server.settings, WITH_POOL, { AENV_SPARE_VMMS: '1' });
      await server.start();
      const work = { driveID: 'work', image: smallImage(), readOnly: false, subPath: 'open' };
      const name = await templateWithDrive(server, 'warm', [{ driveID: 'data', image: smallImage() }, work]);
      // One create alone makes no pool.
      for (const text of ['one', 'two']) await (await Sandbox.create(name)).files.write('/mnt/work/note', text);
      const own = () => driveExportsOf(server).filter(({ kind }) => kind === 'disk');
      await eventually(async () => (await server.node()).load.warmCount > 0);
      const before = own().map((disk) => disk.name);
      const sandbox = await Sandbox.create(name);
      const { machine } = JSON.parse(
        readFileSync(join(server.home, `host/ledger/open/${sandbox.sandboxId}.json`), 'utf8'),
      );
      expect(before).toContain(`${machine.name}.drive1`);
      expect(await output(sandbox, 'echo second >> /mnt/work/note; cat /mnt/data/hello /mnt/work/note')).toBe(
        'hello\nsecond',
      );

      await server.api('POST', '/volumes', { name: 'cover' });
      const covered = await server.api('POST', '/v2/sandboxes', {
        templateID: name,
        volumeMounts: [{ name: 'cover', path: '/mnt' }],
      });
      expect(covered.body).toMatchObject({ code: 400, message: expect.stringContaining('would hide the drive') });
      const within = await Sandbox.create(name, { volumeMounts: { '/mnt/work/volume': 'cover' } });
      expect(await output(within, 'stat -f -c %T /mnt/work /mnt/work/volume')).toBe('ext2/ext3\nnfs');
    },
  );
});

describe.skipIf(S3_MISSING)('in a fleet,', () => {
  const [SANDBOXES, LAYERS, FILES_PER_LAYER, SHARED_FILES] = [20, 4, 256, 4];
  const md5 = (parts) => createHash('md5').update(Buffer.concat(parts)).digest('hex');

  test(
    '20 sandboxes share a drive of 10 GiB, of which a new host fetches only what they read, once',
    { ...SLOW, timeout: 900_000 },
    async () => {
      const fleet = await TestFleet.start({ apiServers: 1, hosts: 1 });
      onTestFinished(() => fleet.destroy());
      const [[api], [builder]] = [fleet.apiServers, fleet.hosts];
      // 1 GiB of random bytes in files of 1 MiB. The rest of the drive is free space.
      const contents = times(LAYERS * FILES_PER_LAYER, () => randomBytes(MIB));
      const files = contents.map((content, at) => file(String(at), content));
      const data = image(
        times(LAYERS, (at) => layer(files.slice(at * FILES_PER_LAYER, (at + 1) * FILES_PER_LAYER), 'none')),
      );
      const drives = [{ driveID: 'data', image: data, diskSizeMB: 10 * 1024 }];
      const name = await templateWithDrive(api, 'large', drives);
      await fleet.aenv(['node', 'drain', builder.name]);
      await builder.destroy();

      const { snapshot } = await buildOf(api, name);
      const [chain] = JSON.parse((await (await storeOf(api)).get(keys.manifest(snapshot.id))).body).drives;
      expect(chain.reduce((sum, { bytes }) => sum + bytes, 0)).toBeGreaterThan(1024 * MIB);
      const fetched = [];
      function count({ req, forward }) {
        const { id, bytes } = chain.find((each) => req.url.includes(each.id)) ?? {};
        const [, first = 0, last = bytes - 1] = /^bytes=(\d+)-(\d+)$/.exec(req.headers.range ?? '') ?? [];
        if (id && req.method === 'GET') fetched.push({ id, start: Number(first), end: Number(last) + 1 });
        forward();
      }
      const host = await fleet.addHost({ AENV_S3_ENDPOINT: await startS3Proxy(fleet.s3.endpoint, count, HUB) });
      await api.api('GET', '/nodes');
      const fetchedMiB = () => fetched.reduce((sum, { start, end }) => sum + end - start, 0) / MIB;

      const patient = { ...LONG_LIVED, requestTimeoutMs: 300_000 };
      const sandboxes = await Promise.all(times(SANDBOXES, () => Sandbox.create(name, patient)));
      const atStart = fetchedMiB();
      await Promise.all(
        sandboxes.map(async (sandbox, at) => {
          const numbers = [...times(SHARED_FILES, (shared) => shared * FILES_PER_LAYER), 7 + 50 * at];
          const printed = await output(
            sandbox,
            `cd /mnt/data; cat /sys/block/vdc/size; cat ${numbers.join(' ')} | md5sum`,
            patient,
          );
          expect(printed).toBe(`${20 * 1024 * 1024}\n${md5(numbers.map((number) => contents[number]))}  -`);
        }),
      );
      expect(driveExportsOf(host)).toHaveLength(1);

      const distinctMiB = SHARED_FILES + SANDBOXES;
      console.log(
        `The host fetched ${atStart.toFixed(1)} MiB for the starts, and ${fetchedMiB().toFixed(1)} in all, for ${distinctMiB} MiB of files.`,
      );
      expect(atStart).toBeLessThan(4);
      expect(fetchedMiB()).toBeGreaterThan(distinctMiB);
      // A file's ends take whole chunks of 256 KiB.
      expect(fetchedMiB() - atStart).toBeLessThan(1.5 * distinctMiB);
      const overlaps = (a, b) => a !== b && a.id === b.id && a.start < b.end && b.start < a.end;
      expect(fetched.filter((range) => fetched.some((other) => overlaps(range, other)))).toEqual([]);
    },
  );
});
