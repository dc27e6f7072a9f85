import { mkdirSync, mkdtempSync, rmSync, symlinkSync, truncateSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { dirname, join } from 'node:path';
import { describe, expect, onTestFinished, test } from 'vitest';
import { checkModel } from '../../cli/compose/check.ts';
import { planImages } from '../../cli/compose/images.ts';
import { parseModel } from '../../cli/compose/model.ts';
import { checkHoldsNoLogins, itemsOf, openProject } from '../../cli/compose/project.ts';

const GUEST = '/home/user/myshop';
const DIGEST = `sha256:${'a'.repeat(64)}`;

function folderWith(files) {
  const parent = mkdtempSync(join(tmpdir(), 'aenv-compose-'));
  onTestFinished(() => rmSync(parent, { recursive: true }));
  const folder = join(parent, 'My Shop');
  for (const [path, content] of Object.entries({ 'compose.yaml': '', ...files })) {
    mkdirSync(dirname(join(folder, path)), { recursive: true });
    writeFileSync(join(folder, path), content);
  }
  return folder;
}

const projectWith = (files) => openProject([folderWith(files)]);
const modelOf = (services, more) => parseModel(JSON.stringify({ name: 'myshop', services, ...more }));

describe('a project', () => {
  test('has an override file only if its folder is named', async () => {
    const folder = folderWith({ 'compose.override.yml': '' });
    expect(await openProject([folder])).toMatchObject({
      guestFolder: GUEST,
      files: ['compose.yaml', 'compose.override.yml'],
    });
    expect((await openProject([join(folder, 'compose.yaml')])).files).toEqual(['compose.yaml']);
    await expect(openProject([dirname(folder)])).rejects.toThrow('is not a Compose file, or a folder that holds one');
    await expect(openProject([folder, folderWith({})])).rejects.toThrow('must be in');
  });

  test.each([
    ['a byte-order mark', '\uFEFFA=é\nB=2\n'],
    ['CRLF', 'A=é\r\nB=2\r\n'],
    ['UTF-16', Buffer.from('\uFEFFA=é\r\nB=2\r\n', 'utf16le')],
    ['big-endian UTF-16', Buffer.from('\uFEFFA=é\nB=2\n', 'utf16le').swap16()],
  ])('gives Compose plain text for files with %s, and leaves other files alone', async (_form, saved) => {
    const parsed = ['.env', 'compose.yaml', 'db/prod.env', 'web/Dockerfile', 'web/Dockerfile-dev'];
    const files = Object.fromEntries([...parsed, 'data.csv', '.git/config'].map((name) => [name, saved]));
    const items = await itemsOf(await projectWith({ ...files, '.env.gpg': Buffer.from([0x85, 0, 0xff]) }));
    expect(items.filter((item) => 'text' in item)).toMatchObject(parsed.map((name) => ({ name, text: 'A=é\nB=2\n' })));
    expect(items.flatMap((item) => ('path' in item ? item.name : []))).toEqual(['.env.gpg', 'data.csv', 'db', 'web']);
  });

  test('is refused if its .env is not text, or if it is too large', async () => {
    const latin1 = projectWith({ '.env': Buffer.from('A=1\nB=é\n', 'latin1') });
    await expect(latin1.then(itemsOf)).rejects.toThrow('.env:2: this is not UTF-8');
    const large = await projectWith({ dump: '' });
    truncateSync(join(large.folder, 'dump'), 2 ** 31 + 1);
    await expect(itemsOf(large)).rejects.toThrow('more than 100,000 files or 2 GiB');
  });

  test('takes in no login, and no file that a link leads to', async () => {
    const project = await projectWith({ '../prod.env': 'KEY=secret', 'docker/config.json': '{}' });
    const outside = dirname(project.folder);
    await checkHoldsNoLogins(project, { HOME: outside });
    for (const env of [{ HOME: project.folder }, { HOME: outside, DOCKER_CONFIG: join(project.folder, 'docker') }]) {
      await expect(checkHoldsNoLogins(project, env)).rejects.toThrow('with your logins');
    }
    symlinkSync('../prod.env', join(project.folder, '.env.production'));
    expect(JSON.stringify(await itemsOf(project))).not.toContain('secret');
  });

  test('whose .env chooses its files needs them named', async () => {
    const folder = folderWith({ '.env': 'A=1\r\nCOMPOSE_FILE=compose.yaml:prod.yaml' });
    await expect(openProject([folder])).rejects.toThrow('sets COMPOSE_FILE');
    expect((await openProject([join(folder, 'compose.yaml')])).files).toEqual(['compose.yaml']);
  });

  test('needs a service', () => {
    expect(() => modelOf({})).toThrow('give --profile');
  });
});

describe('the check', () => {
  const bind = (source) => ({ volumes: [{ type: 'bind', source }] });
  const uses = [{ source: 'x' }];

  test.each([
    ['volumes', bind('/etc')],
    ['volumes', bind(`${GUEST}-data`)],
    ['volumes', bind(`${GUEST}/link`)],
    ['volumes', { volumes: [{ type: 'volume', source: 'x' }] }, { volumes: { x: { driver: 'rexray' } } }],
    [
      'volumes',
      { volumes: [{ type: 'volume', source: 'x' }] },
      { volumes: { x: { driver_opts: { o: 'bind', device: '/srv' } } } },
    ],
    ['networks', { networks: { x: null } }, { networks: { x: { external: true } } }],
    ['secrets', { secrets: uses }, { secrets: { x: { file: '/home/user/.npmrc' } } }],
    ['configs', { configs: uses }, { configs: { x: { external: true } } }],
    ['platform', { platform: 'linux/arm64' }],
    ['gpus', { gpus: [{ count: -1 }] }],
    ['post_start', { post_start: [{ command: ['true'] }] }],
    ['runtime', { runtime: 'nvidia' }],
    ['deploy.resources.reservations.devices', { deploy: { resources: { reservations: { devices: [{}] } } } }],
    ['network_mode', { network_mode: 'container:vpn' }],
    ['external_links', { external_links: ['db'] }],
    ['ports', { ports: [{ published: '49983' }] }],
    ['build.context', { build: { context: 'https://example.com/app.git' } }],
    ['build.dockerfile', { build: { context: GUEST, dockerfile: '../Dockerfile' } }],
    ['build.ssh', { build: { context: GUEST, ssh: ['default'] } }],
  ])('refuses %s in %j', async (key, service, more = {}) => {
    const project = await projectWith({});
    symlinkSync('..', join(project.folder, 'link'));
    await expect(checkModel(modelOf({ app: service }, more), project)).rejects.toThrow(`Service app: ${key}: `);
  });

  test("accepts the project's own paths, the guest's Docker socket, and what no service uses", async () => {
    const volumes = [GUEST, `${GUEST}/..data`, '/var/run/docker.sock'].map((source) => ({ type: 'bind', source }));
    const model = modelOf({ app: { volumes, platform: 'linux/amd64' } }, { networks: { idle: { external: true } } });
    await expect(checkModel(model, await projectWith({}))).resolves.toBeUndefined();
  });
});

describe('the images', () => {
  const planFor = async (services, files = {}) => planImages(modelOf(services), await projectWith(files));

  test("are those of the services and of the stages that a build's target needs", async () => {
    const Dockerfile = `# syntax=docker/dockerfile:1
ARG TAG=1
FROM unused AS tests
FROM --platform=$BUILDPLATFORM golang:$TAG AS compile
RUN --mount=type=cache,target=/a --mount=from=tools,target=/b make
FROM compile AS linked
FROM scratch AS release
COPY --from=linked /a /a
COPY --from=assets /a /a
COPY --from=renamed /a /a
COPY --from=mine /a /a
FROM also-unused`;
    const contexts = { assets: `${GUEST}/assets`, renamed: 'docker-image://alpine:3' };
    const services = {
      db: { image: 'redis' },
      cache: { image: 'docker.io/library/redis:latest' },
      web: { build: { context: GUEST, target: 'release', args: { TAG: '2' }, additional_contexts: contexts } },
      base: { image: 'mine', build: { context: GUEST, dockerfile_inline: 'ARG A=debian\nFROM $$A' } },
      job: { image: 'mine' },
    };
    const { wanted } = await planFor(services, { Dockerfile });
    expect(wanted.map(({ image }) => image).sort()).toEqual([
      'alpine:3',
      'debian',
      'docker/dockerfile:1',
      'golang:2',
      'redis',
      'tools',
    ]);
  });

  test('get a tag if they are named by digest', async () => {
    const tag = `docker.io/library/redis:${DIGEST.replace(':', '-')}`;
    const services = { db: { image: `redis:7@${DIGEST}` }, web: { build: { context: GUEST } } };
    const { wanted, override } = await planFor(services, { Dockerfile: `FROM redis@${DIGEST}` });
    expect(wanted).toMatchObject([{ tag }]);
    expect(JSON.parse(override).services).toMatchObject({
      db: { image: tag },
      web: { build: { additional_contexts: { [`redis@${DIGEST}`]: `docker-image://${tag}` } } },
    });
  });

  test('are refused with the service and the line', async () => {
    const web = { build: { context: GUEST } };
    await expect(planFor({ web })).rejects.toThrow(/^Service web: build: .*Dockerfile does not exist/);
    await expect(planFor({ web }, { Dockerfile: '\nFROM --platform=linux/arm64 a' })).rejects.toThrow(
      'Service web: build: Dockerfile:2: sandboxes are linux/amd64',
    );
    await expect(planFor({ db: { image: 'Redis' } })).rejects.toThrow('Service db: image: "Redis" is not an image');
  });
});
