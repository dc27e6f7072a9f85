/**
 * A real sandbox's snapshot leaves as an image, runs as a container, and comes back. Later tests build on earlier ones.
 * @module-tag again
 */
import { once } from 'node:events';
import { readdirSync, readFileSync, rmSync } from 'node:fs';
import { connect, createServer } from 'node:net';
import { join } from 'node:path';
import { pipeline } from 'node:stream';
import { Sandbox } from 'e2b';
import { execa } from 'execa';
import { afterAll, beforeAll, expect, onTestFinished, test } from 'vitest';
import { busyboxLayer } from '../support/image-systems.ts';
import { directory, file, image, layer, whiteout } from '../support/images.ts';
import { PUBLIC, startOutside } from '../support/outside.ts';
import { REGISTRY_LOGIN, startRegistry } from '../support/registry.ts';
import { eventually, output, requireNoRouteOut, TestServer } from '../support/server.ts';
import { LONG_LIVED } from '../support/size.ts';
import { addTeam } from '../support/teams.ts';
import { filesWith, marker } from '../support/traces.ts';
import { openArchive } from '../support/unpack.ts';
import { User } from './cli-user.ts';

const SECRET = marker();
const SMALL = ['--cpu', '1', '--mem', '256'];
const SLOW = { tags: ['full'], timeout: 900_000 };
const { username, password } = REGISTRY_LOGIN;

const FILES = [
  // So that the agent adds its modprobe, and links to its modules.
  ...[whiteout('bin/modprobe'), directory('sbin'), directory('lib')],
  file('etc/profile', 'PATH=/bin\n'),
  ...['docs/a', 'docs/b', 'gone', 'kept', 'edited', 'was-file', 'was-folder/a'].map((path) =>
    file(`srv/${path}`, path),
  ),
];
const SETTINGS = {
  Env: ['PATH=/bin', 'A=image', 'B=image'],
  ExposedPorts: { '80/tcp': {} },
  Labels: { from: 'image' },
};

const DOCKERFILE = `ENV B=build
RUN echo app:x:1000:1000::/home/app:/bin/sh >>/etc/passwd && mkdir /srv/work && chown 1000:1000 /srv/work
WORKDIR /srv/work
USER app
EXPOSE 53/udp
LABEL by=dockerfile
VOLUME /data
ENTRYPOINT ["/bin/sh", "-c"]
CMD ["echo default"]
`;

/** It syncs nothing, so the snapshot has most of this only in its memory. */
const CHANGES = `set -e; cd /srv
rm -r docs/* gone was-file was-folder; mkdir was-file; echo file >was-folder; echo more >>edited
echo linked >one; ln one two; ln -s one link; chown 70000:5 one; chmod 4750 one; chmod o+r one
mknod null c 1 3; mkfifo pipe; touch -d '2001-02-03 04:05:06' "$(printf 'odd\\377')" ${'n'.repeat(200)}
dd if=/bin/busybox of=sparse bs=4096 count=1 seek=500 2>/dev/null
echo 10.0.0.7 database >>/etc/hosts`;

/** What a sandbox and a container must agree on. */
const VIEW = `echo "$(id -u) $PWD $A $B"; cd /
{ find bin srv etc/passwd ! -type d -exec stat -c '%N %a %u:%g %F %h %t:%T %Y %s' {} +
find srv -type d -exec stat -c '%n %a %u:%g %Y' {} +
find srv etc/passwd -type f -exec sha256sum {} +; } | tr '\\377' '?' | sort`;

const user = new User();
let server, registry, outside, source, expected, pushed;

const untilDone = (id) =>
  expect
    .poll(async () => (await server.api('GET', `/exports/${id}`)).body.state, { timeout: 400_000 })
    .toBe('finished');
const archiveAt = (name) => openArchive(join(user.home, name), user.home);

beforeAll(async () => {
  requireNoRouteOut();
  [registry, outside] = await Promise.all([startRegistry({ auth: 'bearer' }), startOutside()]);
  server = await TestServer.withBase({ AENV_DNS_SERVERS: outside.resolver });
  source = image([await busyboxLayer(), layer(FILES)], SETTINGS);
  user.write({
    '.docker/config.json': JSON.stringify({ auths: { [registry.host]: { auth: btoa(`${username}:${password}`) } } }),
    'app/Dockerfile': `FROM ${await registry.push('source:1', source)}\n${DOCKERFILE}`,
  });
  await user.ok('auth', '--url', server.url, '--api-key', server.env.E2B_API_KEY);
  await user.ok('build', 'app', '--name', 'app', '--start-cmd', '', ...SMALL);
});

afterAll(async () => {
  await server?.destroy();
  await Promise.all([registry?.stop(), outside?.stop()]);
  rmSync(user.home, { recursive: true });
});

test("a snapshot is pushed as its source's own layers and one more", async () => {
  const rules = { 'model.test': [{ transform: { headers: { 'X-Key': 'key' } } }] };
  const sandbox = await Sandbox.create('app', { ...LONG_LIVED, envs: { KEY: SECRET }, network: { rules } });
  await sandbox.commands.run(CHANGES, { user: 'root' });
  expected = await output(sandbox, VIEW);
  expect(expected).toMatch(/^1000 \/srv\/work image build\n[^]*srv\/two 4754 70000:5 regular file 2 /);
  const ours =
    '/usr/local/share/ca-certificates/e2b-ca.crt /etc/ssl/certs/ca-certificates.crt /sbin/modprobe /lib/modules/*/*';
  await sandbox.commands.run(`ls ${ours} /etc/profile.d/00-aenv-path.sh && grep AENV_PATH /etc/profile`);
  await sandbox.createSnapshot({ name: 'work' });

  registry.uploads.length = 0;
  pushed = await user.ok('snapshot', 'export', 'work', `${registry.host}/out:1`);
  expect(pushed).toMatch(new RegExp(`^${registry.host}/out:1@sha256:`));
  expect(registry.uploads).toHaveLength(2);
  expect(await user.json('export', 'ls')).toMatchObject([{ state: 'finished', layers: 3, sourceLayers: 2, notes: [] }]);
  expect(await user.ok('snapshot', 'export', 'work', `${registry.host}/out:1`)).toBe(pushed);
  await sandbox.kill();
});

test("its archive is the same image, with what changed and nothing of aenv's or the sandbox's own", async () => {
  expect(await user.ok('snapshot', 'export', 'work', 'work.tar')).toBe('work.tar');
  const archive = await archiveAt('work.tar');
  expect(pushed.split('@')[1]).toBe(archive.digest);
  expect(archive.manifest.layers.slice(0, -1)).toMatchObject(source.layers.map(({ digest }) => ({ digest })));
  const inSrv = `.wh.gone docs/ docs/.wh..wh..opq edited link ${'n'.repeat(200)} null odd\\377 one pipe sparse two was-file/ was-folder work/`;
  expect(await archive.names()).toEqual([
    ...['data/', 'etc/', 'etc/hosts', 'etc/passwd', 'srv/'],
    ...inSrv.split(' ').map((name) => `srv/${name}`),
  ]);
  expect(archive.config.config).toEqual({
    ...{ User: 'app', WorkingDir: '/srv/work', Env: ['PATH=/bin', 'A=image', 'B=build'] },
    ...{ Entrypoint: ['/bin/sh', '-c'], Cmd: ['echo default'], Volumes: { '/data': {} } },
    ...{ ExposedPorts: { '80/tcp': {}, '53/udp': {} }, Labels: { from: 'image', by: 'dockerfile' } },
  });
  expect(readFileSync(join(await archive.unpack(), 'etc/hosts'), 'utf8').trim()).toBe('10.0.0.7 database');
  expect(await filesWith(user.home, SECRET)).toEqual([]);
  expect([
    ...readdirSync(join(server.home, 'host/scratch')),
    ...(await filesWith(join(server.home, 'store/archives'), 'ustar')),
  ]).toEqual([]);
});

test.for([
  ['from the registry', () => `${registry.host}/out:1`],
  ['from the archive', () => 'work.tar'],
])('pulled back %s, it starts as a sandbox with the same files, user, variables and folder', async ([, name]) => {
  const sandbox = await Sandbox.create(await user.ok('pull', name(), '--name', 'back', ...SMALL));
  expect(await output(sandbox, VIEW)).toBe(expected);
  expect(await output(sandbox, 'echo "[$KEY]"; grep database /etc/hosts')).toBe('[]\n10.0.0.7 database');
  await sandbox.kill();
});

test('a template exports too, and to another team a public one is one layer that names no source', SLOW, async () => {
  await user.ok('snapshot', 'export', 'app', 'app.tar');
  expect(await (await archiveAt('app.tar')).names()).toEqual(['data/', 'etc/', 'etc/passwd', 'srv/', 'srv/work/']);

  await user.ok('template', 'publish', 'app');
  const team = await addTeam(server, 'red', { privateRegistries: true });
  expect((await team.api('GET', '/snapshots/app/source')).body).toEqual({});
  const { stderr } = await user.run(['snapshot', 'export', 'app', 'theirs.tar'], { env: { AENV_TEAM: 'red' } });
  expect(stderr).toContain('The image is one layer');
  const archive = await archiveAt('theirs.tar');
  const { Labels, ...rest } = (await archiveAt('app.tar')).config.config;
  expect([Labels, archive.config.config]).toEqual([{ from: 'image', by: 'dockerfile' }, rest]);
  expect(stderr).toContain('It has no labels');
  expect(JSON.stringify([archive.manifest, stderr])).not.toContain(registry.host);
  expect((await archive.names()).filter((name) => /modules|modprobe|aenv|etc\/hostname|resolv/.test(name))).toEqual([]);
});

test('an export of base shows its progress, outlives its server, and leaves nothing behind', SLOW, async () => {
  const id = await user.ok('snapshot', 'export', 'base', 'base.tar', '--detach');
  await eventually(async () => (await server.api('GET', `/exports/${id}`)).body.progress.totalBytes > 0, 200_000);
  await server.stop('SIGKILL');
  await server.start();
  await untilDone(id);
  await user.ok('export', 'watch', id, 'base.tar');
  const archive = await archiveAt('base.tar');
  expect(archive.config.config).toEqual({ User: 'user', WorkingDir: '/home/user' });
  expect((await execa('chroot', [await archive.unpack(), 'python3', '-c', 'print(6 * 7)'])).stdout).toBe('42');
  expect(readdirSync(join(server.home, 'host/scratch'))).toEqual([]);
  expect(readdirSync(join(server.home, 'host/blockd/exports')).filter((name) => name.startsWith('export-'))).toEqual(
    [],
  );
  expect(server.processes().filter(({ command }) => command.includes('aenv-convert'))).toEqual([]);
});

/** Serves a registry on loopback at a public address too, where a guest can reach it. */
async function exposed({ host }) {
  const [path, port] = [join(user.home, 'registry.sock'), host.split(':')[1]];
  const relay = createServer((from) => pipeline(from, connect(port, '127.0.0.1'), from, () => {})).listen(path);
  const script = `const net = require('net');
    const forward = (from) => require('stream').pipeline(from, net.connect(process.argv[1]), from, () => {});
    net.createServer(forward).listen(5000, '0.0.0.0', () => console.log('ready'))`;
  const forwarder = execa('nsenter', [`--net=/proc/${outside.pid}/ns/net`, process.execPath, '-e', script, path], {
    reject: false,
  });
  onTestFinished(() => void (forwarder.kill(), relay.close()));
  await once(forwarder.stdout, 'data');
  return `${PUBLIC}:5000`;
}

test(
  'Docker pulls it and loads its archive, and runs both with the same files, user, variables and folder',
  SLOW,
  async () => {
    const open = await startRegistry();
    onTestFinished(open.stop);
    await user.ok('snapshot', 'export', 'work', `${open.host}/out:1`);
    const address = await exposed(open);
    const built = await user.run(['docker'], { env: { AENV_CACHE_DIR: process.env.AENV_CACHE_DIR } });
    expect(built.exitCode, built.stderr).toBe(0);
    const sandbox = await Sandbox.create('docker', { ...LONG_LIVED, requestTimeoutMs: 240_000 });
    const run = (command) => output(sandbox, command, { user: 'root', envs: { VIEW }, timeoutMs: 0 });

    await sandbox.files.write('/etc/docker/daemon.json', JSON.stringify({ 'insecure-registries': [address] }), {
      user: 'root',
    });
    await run(`kill -HUP $(pidof dockerd); until docker info | grep -q ${address}; do sleep 1; done`);
    await sandbox.files.write('/work.tar', new Blob([readFileSync(join(user.home, 'work.tar'))]), { user: 'root' });
    for (const [command, name] of [
      [`docker pull ${address}/out:1`, `${address}/out:1`],
      ['docker load --input /work.tar', 'localhost/work'],
    ]) {
      await run(command);
      expect(await run(`docker run --rm --pull never ${name} "$VIEW"`)).toBe(expected);
      expect(await run(`docker run --rm ${name} && docker rmi ${name} >/dev/null`)).toBe('default');
    }
  },
);
