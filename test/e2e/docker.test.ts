// The template `docker`, and Compose stacks on it. Within each group, later tests build on earlier ones.
import { readFile, rm } from 'node:fs/promises';
import { ALL_TRAFFIC, Sandbox } from 'e2b';
import { afterAll, beforeAll, describe, expect, test } from 'vitest';
import { busyboxLayer, busyboxProgram } from '../support/image-systems.ts';
import { file, image, layer } from '../support/images.ts';
import { OTHER_PUBLIC, PUBLIC, startOutside } from '../support/outside.ts';
import { REGISTRY_LOGIN, startRegistry } from '../support/registry.ts';
import { eventually, output, requireNoRouteOut, TestServer } from '../support/server.ts';
import { pushStackImages, STACK_FILES } from '../support/stack.ts';
import { User } from './cli-user.ts';

const BUILD_MS = 600_000;
const OPTIONS = { timeoutMs: 3_600_000, requestTimeoutMs: 240_000 };
const LOGIN = btoa(`${REGISTRY_LOGIN.username}:${REGISTRY_LOGIN.password}`);

const user = new User();
let server;
let outside;
let mirror;
let closed;
let busybox;
let withoutTemplate;

const run = (sandbox, command) => output(sandbox, command, { timeoutMs: 0 });
const inFolder = (folder, files) =>
  Object.fromEntries(Object.entries(files).map(([path, content]) => [`${folder}/${path}`, content]));

async function get(sandbox, path) {
  const headers = { 'e2b-sandbox-id': sandbox.sandboxId, 'e2b-sandbox-port': '8080' };
  return (await (await fetch(server.url + path, { headers })).text()).trim();
}

beforeAll(async () => {
  requireNoRouteOut();
  outside = await startOutside();
  [mirror, closed] = await Promise.all([startRegistry(), startRegistry({ auth: 'basic' })]);
  busybox = await pushStackImages(mirror);
  server = await TestServer.withBase({ AENV_REGISTRY_MIRROR: mirror.host, AENV_DNS_SERVERS: outside.resolver });
  await user.ok('auth', '--url', server.url, '--api-key', server.env.E2B_API_KEY);
  user.write(inFolder('shop', STACK_FILES));
  withoutTemplate = await user.run(['build', '--compose', 'shop', '--name', 'stack']);
  const { exitCode, stderr } = await user.run(['docker'], { env: { AENV_CACHE_DIR: process.env.AENV_CACHE_DIR } });
  expect(exitCode, stderr).toBe(0);
}, BUILD_MS);

afterAll(async () => {
  await server?.destroy();
  await Promise.all([outside?.stop(), mirror?.stop(), closed?.stop(), rm(user.home, { recursive: true })]);
});

describe('a sandbox of the template docker', { timeout: BUILD_MS }, () => {
  let sandbox;
  const inClient = (copy, command) => run(copy, `docker exec client sh -c '${command}'`);
  afterAll(() => sandbox?.kill());

  test('builds an image, whose containers reach each other by name and publish a port', async () => {
    sandbox = await Sandbox.create('docker', OPTIONS);
    expect(await sandbox.getInfo()).toMatchObject({ cpuCount: 2, memoryMB: 2048 });
    await sandbox.files.write('app/busybox', new Blob([await readFile(await busyboxProgram())]));
    await sandbox.files.write(
      'app/Dockerfile',
      'FROM scratch\nCOPY --chmod=755 busybox /bin/\nRUN ["busybox", "--install", "-s", "/bin"]\n',
    );
    await run(sandbox, 'docker build --tag app app && docker network create net');
    const serve = 'echo $RANDOM$RANDOM >/dev/shm/mark && exec httpd -f -h /dev/shm';
    await run(sandbox, `docker run --detach --network net --name web --publish 8080:80 app sh -c '${serve}'`);
    await run(sandbox, 'docker run --detach --network net --name client app sleep 1d');
    const mark = await eventually(async () => /^\d+$/.exec(await get(sandbox, '/mark'))?.[0]);
    expect(await inClient(sandbox, 'wget -q -O - web/mark')).toBe(mark);
    expect(await run(sandbox, 'docker info --format {{.Driver}}')).toBe('overlay2');
  });

  test('keeps its containers running after a pause and in a fork', async () => {
    const mark = await get(sandbox, '/mark');
    await sandbox.pause(OPTIONS);
    await sandbox.connect(OPTIONS);
    const [fork] = await sandbox.fork(OPTIONS);
    for (const copy of [sandbox, fork]) {
      expect([await get(copy, '/mark'), await inClient(copy, 'wget -q -O - web/mark')]).toEqual([mark, mark]);
    }
    await fork.kill();
  });

  test("holds its containers to the sandbox's network policy", async () => {
    const each = `for to in ${PUBLIC} ${OTHER_PUBLIC} api.test; do wget -q -O - $to/self || echo -n none; echo; done`;
    const reached = async () => (await inClient(sandbox, each)).split('\n');
    expect(await reached()).toEqual([PUBLIC, OTHER_PUBLIC, PUBLIC]);
    await sandbox.updateNetwork({ denyOut: [PUBLIC] });
    expect(await reached()).toEqual(['none', OTHER_PUBLIC, 'none']);
    await sandbox.updateNetwork({ allowOut: ['api.test'], denyOut: [ALL_TRAFFIC] });
    expect(await reached()).toEqual(['none', 'none', PUBLIC]);
  });
});

describe('a Compose stack', { timeout: BUILD_MS }, () => {
  const BUILD = ['build', '--compose', 'shop', '--name', 'stack', '--profile', 'jobs', '--env', 'WORD=a $b'];
  let sandbox;
  afterAll(() => sandbox?.kill());

  test('needs the template docker, and says how to make it', () => {
    expect(withoutTemplate).toMatchObject({ exitCode: 1, stderr: expect.stringContaining('`aenv docker`') });
  });

  test('is running and healthy in a new sandbox, which has no network', async () => {
    const worker = await closed.push('team/worker', image([await busyboxLayer(), layer([file('secret', 'private')])]));
    const override = `
services:
  web:
    build: { args: { BASE: 'busybox@${busybox.digest}' } }
  migrate:
    image: busybox@${busybox.digest}
  worker:
    image: ${worker}
    command: /bin/sleep 1d
    environment: { WORD: '\${WORD}' }
    profiles: [jobs]`;
    // As PowerShell and Notepad save them.
    user.write({
      'shop/compose.override.yaml': Buffer.from(`\uFEFF${override.replaceAll('\n', '\r\n')}`, 'utf16le'),
      'shop/.env': '\uFEFFSTART=40\r\nOTHER=1',
      '.docker/config.json': JSON.stringify({ auths: { [closed.host]: { auth: LOGIN } } }),
    });
    await user.ok(...BUILD);

    sandbox = await Sandbox.create('stack', { ...OPTIONS, allowInternetAccess: false });
    expect([await get(sandbox, '/cgi-bin/count'), await get(sandbox, '/pages/hello')]).toEqual(['41', 'hello']);
    const listed = await run(sandbox, "docker compose ps --all --format '{{.Service}} {{.State}} {{.Health}}'");
    expect(listed.split(/ *\n/)).toEqual([
      'db running healthy',
      'migrate exited',
      'web running healthy',
      'worker running',
    ]);
  });

  test('has a database of its own in each fork', async () => {
    const [one, other] = await sandbox.fork({ ...OPTIONS, count: 2 });
    const counts = [];
    for (const copy of [one, one, other, sandbox]) counts.push(await get(copy, '/cgi-bin/count'));
    expect(counts).toEqual(['42', '43', '42', '42']);
    await Promise.all([one.kill(), other.kill()]);
  });

  test('runs a command in a service, with its input and its status', async () => {
    const script = 'echo "$WORD"; /bin/cat /secret -; exit 3';
    const args = ['exec', '--service', 'worker', sandbox.sandboxId, '/bin/sh', '-c', script];
    expect(await user.run(args, { input: ' input' })).toMatchObject({ exitCode: 3, stdout: 'a $b\nprivate input' });
    expect(await user.ok('exec', '--service', 'db', '--user', 'nobody', sandbox.sandboxId, 'whoami')).toBe('nobody');
    expect(await user.run(['exec', '--service', 'migrate', sandbox.sandboxId, 'true'])).toMatchObject({
      exitCode: 1,
      stderr: 'No service "migrate" is running in this sandbox. These are: db web worker.',
    });
  });

  test("holds no registry's login", async () => {
    const places = '/etc /home /root /run /tmp /var/log /var/lib/docker/{image,containers} /proc/[0-9]*/environ';
    // The image's name shows that the search works.
    await sandbox.files.write('/dev/shm/words', [LOGIN, REGISTRY_LOGIN.username, 'team/worker'].join('\n'));
    const found = await run(sandbox, `sudo bash -c 'grep -rhoasF -D skip -f /dev/shm/words ${places}' | sort -u`);
    expect(found).toBe('team/worker');
  });

  test('is built again from the cache, with no layer pulled', async () => {
    mirror.downloads.length = 0;
    const { exitCode, stderr } = await user.run(BUILD);
    expect([exitCode, stderr]).toEqual([0, expect.stringContaining('CACHED the snapshot')]);
    expect(mirror.downloaded(busybox.layers[0].digest).requests).toBe(0);
  });

  test('names each service and key that a sandbox cannot honour', async () => {
    user.write({
      'odd/compose.yaml': `
services:
  a: { image: busybox, platform: linux/arm64, volumes: ['../data:/data', 'kept:/kept'] }
  b: { image: busybox, devices: [/dev/dri] }
volumes:
  kept: { external: true }`,
    });
    const { exitCode, stderr } = await user.run(['build', '--compose', 'odd/compose.yaml', '--name', 'odd']);
    expect([exitCode, stderr.match(/Service \w+: \w+: \S+/g)]).toEqual([
      1,
      [
        'Service a: platform: sandboxes',
        'Service a: volumes: ../data',
        'Service a: volumes: "kept"',
        'Service b: devices: a',
      ],
    ]);
    expect(await user.json('list', '--metadata', 'aenv-purpose=compose-config')).toEqual([]);
  });

  test('shows the log of a service that fails', async () => {
    user.write({
      'broken/compose.yaml': `
services:
  app:
    image: busybox:1
    command: sh -c 'echo no table $$((6 * 7)); exit 3'`,
    });
    const { exitCode, stderr } = await user.run(['build', '--compose', 'broken', '--name', 'broken']);
    expect([exitCode, stderr]).toEqual([1, expect.stringMatching(/no table 42\nService app exited with status 3\./)]);
  });

  test('is not saved with a service that keeps failing, though Docker restarts it', async () => {
    user.write({
      'looping/compose.yaml': `
services:
  app:
    image: busybox:1
    restart: on-failure:3
    command: sh -c 'sleep 2; exit 1'`,
    });
    const { exitCode, stderr } = await user.run(['build', '--compose', 'looping', '--name', 'looping']);
    expect([exitCode, stderr]).toEqual([1, expect.stringContaining('Service app exited with status 1.')]);
  });
});
