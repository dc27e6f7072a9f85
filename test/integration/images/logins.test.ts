import { readFile } from 'node:fs/promises';
import { join } from 'node:path';
import { text } from 'node:stream/consumers';
import { afterAll, beforeAll, describe, expect, test } from 'vitest';
import { dockerLogin } from '../../../src/host/images/docker-config.ts';
import { listen, serveImage, sources } from '../../support/image-server.ts';
import { file, image, layer } from '../../support/images.ts';
import { REGISTRY_LOGIN, startRegistry } from '../../support/registry.ts';
import { folderWith } from '../../support/setup.ts';

const data = layer([file('a')]);
const app = image([data]);
const { username, password } = REGISTRY_LOGIN;
const auth = btoa(`${username}:${password}`);

/** The environment of a user with this Docker config, and with a helper called `test` that runs `script`. */
async function userWith(config, script = 'exit 1') {
  const HOME = await folderWith({
    '.docker/config.json': typeof config === 'string' ? config : JSON.stringify(config),
    'docker-credential-test': `#!/bin/sh\necho "$1 $(/bin/cat)" >> "$HOME/asked"\n${script}\n`,
  });
  return { HOME, PATH: HOME };
}
const answering = (Username, Secret) => `echo '${JSON.stringify({ Username, Secret })}'`;

describe('with a real registry', () => {
  let registry;
  let name;
  beforeAll(async () => {
    registry = await startRegistry({ auth: 'bearer' });
    name = await registry.push('library/private', app);
  });
  afterAll(() => registry.stop());
  const pull = async (env, credentials) => (await sources({ env })(name, credentials).resolve()).digest;

  test.each([
    ['auth', (host) => ({ auths: { [host]: { auth } } })],
    ['a user and a password under a URL', (host) => ({ auths: { [`http://${host}/v2/`]: { username, password } } })],
    ['credsStore', (host) => ({ auths: { [host]: {} }, credsStore: 'test' })],
    ['credHelpers, before credsStore', (host) => ({ credHelpers: { [host]: 'test' }, credsStore: 'absent' })],
  ])("Docker's config gives a login by %s", async (_, configFor) => {
    expect(await pull(await userWith(configFor(registry.host), answering(username, password)))).toBe(app.digest);
  });

  test('DOCKER_CONFIG comes before HOME, and a request before both', async () => {
    const wrong = await userWith({ auths: { [registry.host]: { username, password: 'wrong' } } });
    const DOCKER_CONFIG = join((await userWith({ auths: { [registry.host]: { auth } } })).HOME, '.docker');
    await expect(pull(wrong)).rejects.toThrow('refused the credentials');
    expect([await pull({ ...wrong, DOCKER_CONFIG }), await pull(wrong, REGISTRY_LOGIN)]).toEqual([
      app.digest,
      app.digest,
    ]);
  });

  test("the mirror gets its own login, not Docker Hub's", async () => {
    const pullAs = async (key) =>
      sources({ env: await userWith({ auths: { [key]: { auth } } }), mirror: registry.host })('private').resolve();
    expect((await pullAs(registry.host)).digest).toBe(app.digest);
    await expect(pullAs('https://index.docker.io/v1/')).rejects.toThrow('give credentials');
  });

  test.each([
    ['a helper without the login', { credsStore: 'test' }, 'echo credentials not found; exit 1', 'give credentials'],
    [
      'a failing helper',
      { credsStore: 'test' },
      'echo hunter2; exit 1',
      /^docker-credential-test gave no login[^h]*why.$/,
    ],
    ['a missing helper', { credsStore: 'absent' }, '', 'docker-credential-absent, which is not on PATH'],
    ['a helper that is a path', { credsStore: '../test' }, '', 'not a valid Docker config'],
    ['a damaged config', '{', '', 'not a valid Docker config'],
  ])('%s is a clear error', async (_, config, script, message) => {
    await expect(pull(await userWith(config, script))).rejects.toThrow(message);
  });
});

test("Docker Hub's login is found under the name that `docker login` gives it", async () => {
  const [host, key] = ['registry-1.docker.io', 'https://index.docker.io/v1/'];
  expect(await dockerLogin(host, await userWith({ auths: { [key]: { auth: btoa('me:a:b') } } }))).toEqual({
    username: 'me',
    password: 'a:b',
  });
  const env = await userWith({ credsStore: 'test' }, answering('me', 'secret'));
  await dockerLogin(host, env);
  expect(await readFile(join(env.HOME, 'asked'), 'utf8')).toBe(`get ${key}\n`);
});

describe('a token', () => {
  /** A registry that takes only the newest token of its service. */
  async function tokenRegistry(field = 'token') {
    const state = { valid: undefined, asked: [] };
    const service = await listen(async (req, res) => {
      const parameters = new URLSearchParams(req.method === 'POST' ? await text(req) : req.url.split('?')[1]);
      state.asked.push({ ...Object.fromEntries(parameters), login: req.headers.authorization });
      res.end(JSON.stringify({ [field]: (state.valid = `token-${state.asked.length}`) }));
    });
    const { host } = await listen((req, res) => {
      if (req.headers.authorization === `Bearer ${state.valid}`) return serveImage(app, req, res);
      res.writeHead(401, { 'www-authenticate': `Bearer realm="http://${service.host}/t",service="s"` }).end();
    });
    return Object.assign(state, { host, name: `${host}/team/app` });
  }
  const wanted = { service: 's', scope: 'repository:team/app:pull' };

  test.each(['token', 'access_token'])('comes as %s without a login', async (field) => {
    const { name, asked } = await tokenRegistry(field);
    expect((await sources()(name).resolve()).digest).toBe(app.digest);
    expect(asked).toEqual([wanted]);
  });

  test('is shared by reads at one time, and renewed when it is refused', async () => {
    const registry = await tokenRegistry();
    const sourceOf = sources();
    for (const count of [1, 2]) {
      registry.valid = 'revoked';
      await Promise.all([0, 1, 2, 3].map((offset) => sourceOf(registry.name).readRange(data, offset, 1)));
      expect(registry.asked).toHaveLength(count);
    }
  });

  test('is traded for an identity token, from the config or a helper', async () => {
    const { host, name, asked } = await tokenRegistry();
    await sources({ env: await userWith({ auths: { [host]: { identitytoken: 'one' } } }) })(name).resolve();
    await sources({ env: await userWith({ credsStore: 'test' }, answering('<token>', 'two')) })(name).resolve();
    const grant = { ...wanted, grant_type: 'refresh_token' };
    expect(asked).toMatchObject(['one', 'two'].map((refresh_token) => ({ ...grant, refresh_token })));
  });

  test("is asked for with Google's key as the password", async () => {
    const { name, asked } = await tokenRegistry();
    await sources()(name, { type: 'gcp', serviceAccountJson: '{"a":1}' }).resolve();
    expect(asked[0].login).toBe(`Basic ${btoa('_json_key:{"a":1}')}`);
  });

  test('is asked for with the login that ECR gives for AWS keys', async () => {
    const { name, asked } = await tokenRegistry();
    const ecr = await listen((req, res) => {
      if (!req.headers.authorization.includes('Credential=right/')) res.writeHead(400).end('{"__type":"Unrecognized"}');
      else res.end(JSON.stringify({ authorizationData: [{ authorizationToken: btoa('AWS:granted') }] }));
    });
    const sourceOf = sources({ ecrEndpoint: `http://${ecr.host}` });
    const keys = { type: 'aws', awsSecretAccessKey: 'secret', awsRegion: 'us-east-1' };
    await sourceOf(name, { ...keys, awsAccessKeyId: 'right' }).resolve();
    expect(asked[0].login).toBe(`Basic ${btoa('AWS:granted')}`);
    await expect(sourceOf(name, { ...keys, awsAccessKeyId: 'wrong' }).resolve()).rejects.toThrow('AWS refused');
  });
});
