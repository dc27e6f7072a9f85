// The routes of secrets, header rules and the egress proxy, and what hosts are told of them.
import { readFileSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { rootCertificates } from 'node:tls';
import { Sandbox, Secret, SecretNotFoundError } from 'e2b';
import { execa } from 'execa';
import { afterAll, beforeAll, describe, expect, test } from 'vitest';
import { z } from 'zod';
import { ClusterSecret } from '../../domain/secrets.ts';
import { readSecret } from '../../store/home.ts';
import { keys } from '../../store/keys.ts';
import { holdToDocument } from '../support/openapi.ts';
import { ALLOWED, startResolver } from '../support/outside.ts';
import { AENV, output, WITH_THREADS } from '../support/server.ts';
import { addKey, addTeam } from '../support/teams.ts';
import { pythonWithSdk } from '../support/toolchain.ts';
import { filesWith, textOf } from '../support/traces.ts';
import { simulatedServer } from './harness/index.ts';

let server, resolver, red, blue;
beforeAll(async () => {
  resolver = await startResolver();
  server = await simulatedServer({
    ...WITH_THREADS,
    AENV_DNS_SERVERS: `127.0.0.1:${resolver.address().port}`,
    AENV_ALLOWED_RANGES: `${ALLOWED}/32`,
    AENV_LOG_LEVEL: 'debug',
  });
  await holdToDocument(server);
  [red, blue] = [await addTeam(server, 'red'), await addTeam(server, 'blue')];
});
afterAll(async () => {
  await server?.destroy();
  resolver?.close();
});

describe('secrets', () => {
  test('the SDK creates, updates, lists and destroys them', async () => {
    const made = await Secret.create('Model-Key', 'one', { ...red.options, metadata: { a: 'b' } });
    expect(made).toMatchObject({ name: 'model-key', version: 1, secretId: expect.stringMatching(/^sec_/) });
    await expect(Secret.create('model-key', 'two', red.options)).rejects.toThrow('409');
    const kept = await Secret.update(made.secretId, 'two', red.options);
    expect(kept).toMatchObject({ version: 2, metadata: { a: 'b' }, createdAt: made.createdAt });
    const replaced = await Secret.update('MODEL-KEY', 'three', { ...red.options, metadata: { c: 'd' } });
    expect([replaced.version, replaced.metadata]).toEqual([3, { c: 'd' }]);
    expect(await Secret.getInfo('model-key', red.options)).toEqual(replaced);

    await Promise.all(['z', 'a_1', 'a-1'].map((name) => Secret.create(name, 'v', red.options)));
    const pages = Secret.list({ ...red.options, limit: 2 });
    const names = [];
    while (pages.hasNext) names.push((await pages.nextItems()).map(({ name }) => name));
    expect(names).toEqual([
      ['a-1', 'a_1'],
      ['model-key', 'z'],
    ]);
    expect((await red.api('GET', '/secrets/z')).headers.get('cache-control')).toBe('no-store');

    expect([await Secret.destroy('z', red.options), await Secret.destroy('z', red.options)]).toEqual([true, false]);
    expect(await Secret.exists('z', red.options)).toBe(false);
    await expect(Secret.update('z', 'v', red.options)).rejects.toThrow(SecretNotFoundError);
  });

  test("another team's are as if they did not exist, and a read-only key changes none", async () => {
    const { secretId } = await Secret.create('reds', 'v', red.options);
    for (const [method, body] of [['GET'], ['POST', { value: 'v' }], ['DELETE']]) {
      const answers = await Promise.all(
        ['none', 'reds', secretId].map((id) => blue.api(method, `/secrets/${id}`, body)),
      );
      expect(answers.map(({ body }) => body)).toEqual(Array(3).fill({ code: 404, message: answers[0].body.message }));
    }
    expect([(await blue.api('GET', '/secrets')).body, (await server.api('GET', '/secrets')).body]).toEqual([[], []]);
    await Secret.create('reds', 'v', blue.options);

    const reader = await addKey(server, 'red-reader', { team: 'red', readOnly: true });
    expect((await reader.api('DELETE', '/secrets/reds')).status).toBe(403);
    expect(await Secret.getInfo('reds', reader.options)).toMatchObject({ secretId, version: 1 });
  });

  test('a placeholder is shown to writers, and an idempotency key finds the first secret', async () => {
    const create = (body) => red.api('POST', '/secrets', { value: 'v', ...body }, { 'idempotency-key': 'once' });
    const { body: made } = await create({ name: 'random', randomizedPlaceholder: true });
    expect(made.placeholder).toMatch(/^\$\{e2b\.secrets\.v2\.[0-9a-f]{32}\}$/);
    expect((await create({ name: 'random', randomizedPlaceholder: true, value: 'other' })).body).toEqual(made);
    expect((await create({ name: 'other' })).body.error_code).toBe('idempotency_request_mismatch');

    const reader = await addKey(server, 'placeholder-reader', { team: 'red', readOnly: true });
    const answers = [
      await red.api('POST', '/secrets/random', { value: 'next' }),
      await red.api('GET', '/secrets/random?includePlaceholder=false'),
      await reader.api('GET', '/secrets/random'),
      await reader.api('GET', '/secrets'),
      await red.api('GET', '/secrets/random'),
      await red.api('GET', '/secrets'),
    ];
    const shows = ({ body }) => JSON.stringify(body).includes(made.placeholder);
    expect(answers.map(shows)).toEqual([false, false, false, false, true, true]);
    expect(await filesWith(server.home, made.placeholder.slice(-33, -1))).toEqual([]);
  });

  const entries = (count, value) => Object.fromEntries(Array.from({ length: count }, (_, at) => [`k${at}`, value]));
  test.each([
    ['name', { name: 'a b' }],
    ['name', { name: 'SEC_a' }],
    ['name', { name: 'a'.repeat(129) }],
    ['value', { value: 'é'.repeat(32_769) }],
    ['value', { value: 5 }],
    ['metadata', { metadata: entries(33, '') }],
    ['metadata', { metadata: entries(9, 'v'.repeat(1000)) }],
    ['metadata', { metadata: { ['k'.repeat(129)]: '' } }],
    ['metadata.a', { metadata: { a: 'v'.repeat(1025) } }],
  ])('a bad %s gets a 400', async (field, fields) => {
    const { body } = await red.api('POST', '/secrets', { name: 'bad', value: 'v', ...fields });
    expect(body).toMatchObject({ code: 400, message: expect.stringMatching(`^${field}: `) });
  });

  test('a body that is not JSON is not quoted', async () => {
    const { body } = await red.api('POST', '/secrets', '{"name": "bad", "value": hush}');
    expect(body).toEqual({ code: 400, message: 'body: is not valid JSON' });
  });

  test("a team's limit is its own", async () => {
    const full = await addTeam(server, 'full');
    const value = 'x'.repeat(64 << 10);
    const create = (team, at) => team.api('POST', '/secrets', { name: `s${at}`, value });
    const answers = await Promise.all(Array.from({ length: 17 }, (_, at) => create(full, at)));
    expect(answers.filter(({ status }) => status !== 201).map(({ body }) => body)).toMatchObject([
      { code: 409, error_code: 'secret_limit_reached' },
    ]);
    expect((await create(blue, 0)).status).toBe(201);
  });

  test('the CLI sets one from a file or its input, and never from an argument', async () => {
    const team = await addTeam(server, 'cli');
    const env = { AENV_URL: server.url, AENV_API_KEY: team.key };
    const aenv = (args, input = '') =>
      execa(process.execPath, [AENV, 'secret', ...args], { env, input, reject: false });
    const file = join(server.simulation.folder, 'key.txt');
    writeFileSync(file, '\uFEFFfrom-a-file\r\n');
    expect((await aenv(['set', 'Key', '--metadata', 'a=b'], 'piped\n')).stdout).toBe('key');
    expect((await aenv(['set', 'key', '--from-file', file])).stderr).toContain('version 2');
    expect((await aenv(['set', 'key', 'given'], 'piped')).failed).toBe(true);
    expect(JSON.parse((await aenv(['ls'])).stdout)).toMatchObject([{ currentVersion: 2, metadata: { a: 'b' } }]);

    const stored = JSON.parse(readFileSync(join(server.home, 'store', keys.secrets(team.id)))).secrets[0].sealedValue;
    const secret = new ClusterSecret(await readSecret(server.home, 'cluster-secret'));
    expect(secret.decrypt(stored, z.string())).toBe('from-a-file');
    await aenv(['rm', 'key']);
    expect(await Secret.exists('key', team.options)).toBe(false);
  });
});

describe('rules and the proxy', () => {
  const [LITERAL, PASSWORD, CONTROL] = ['a-literal-key', 'a-proxy-password', 'a-control.test'];
  const headers = { Authorization: 'Bearer ${e2b.secrets.key}', 'X-Key': LITERAL };
  const rules = { 'model.test': [{ transform: { headers } }] };
  const shownProxy = { address: 'proxy.test:1080', username: 'u', tls: { serverName: 'p.test' } };
  const proxy = { ...shownProxy, password: PASSWORD, tls: { ...shownProxy.tls, caCert: rootCertificates[0] } };
  const network = { rules: { 'Model.test': rules['model.test'] }, egressProxy: proxy, allowOut: [CONTROL] };
  const BUNDLE = '/etc/ssl/certs/ca-certificates.crt';

  const enforcedFor = ({ sandboxId }) =>
    server.simulation.hardwareOf(server).policies.get(server.simulation.machines(sandboxId)[0].slot);

  test('they follow a resume and a fork, not a snapshot, and stand in clear nowhere', async () => {
    const sandbox = await Sandbox.create({ ...red.options, network });
    const shown = (await sandbox.getInfo()).network;
    expect([shown.rules, shown.egressProxy]).toEqual([rules, shownProxy]);
    const reader = await addKey(server, 'rules-reader', { team: 'red', readOnly: true });
    const { body } = await reader.api('GET', `/sandboxes/${sandbox.sandboxId}`);
    expect(body.network.rules['model.test'][0].transform.headers).toEqual({
      Authorization: '[hidden]${e2b.secrets.key}',
      'X-Key': '[hidden]',
    });
    expect(JSON.stringify(body)).not.toMatch(/sealed|password|CERTIFICATE/);

    await sandbox.pause();
    await sandbox.connect();
    const [fork] = await sandbox.fork();
    for (const each of [sandbox, fork]) {
      expect(enforcedFor(each)).toEqual({ rules, proxy, teamId: red.id, allowOut: [CONTROL] });
    }
    const copy = await Sandbox.create((await sandbox.createSnapshot()).snapshotId, red.options);
    expect([enforcedFor(copy), await output(copy, 'echo $SSL_CERT_FILE')]).toEqual([null, '']);

    const history = textOf((await server.workflow(fork.sandboxId).fetchHistory()).events);
    expect(history).toContain(CONTROL);
    expect(history + server.log).not.toMatch(new RegExp(`${LITERAL}|${PASSWORD}`));
    expect(await filesWith(server.home, CONTROL)).toEqual(
      expect.arrayContaining([expect.stringContaining('/ledger/'), expect.stringContaining('/temporal/')]),
    );
    expect(await filesWith(server.home, LITERAL, PASSWORD)).toEqual([]);

    await fork.updateNetwork({});
    expect((await fork.getInfo()).network).toMatchObject({ rules: undefined, egressProxy: undefined });
    expect(enforcedFor(fork)).toBeNull();
  });

  test('a guest is made to trust the host once it has rules, and only once', async () => {
    const sandbox = await Sandbox.create({ ...red.options, envs: { REQUESTS_CA_BUNDLE: '/own.pem' } });
    await expect(sandbox.files.read(BUNDLE)).rejects.toThrow('does not exist');
    await sandbox.files.write('/own.pem', 'its own');
    // Each of the host's threads gets to know the sandbox without the variables.
    const variables = () =>
      Promise.all([1, 2, 3, 4].map(() => output(sandbox, 'echo $SSL_CERT_FILE $REQUESTS_CA_BUNDLE')));
    expect(await variables()).toEqual(Array(4).fill('/own.pem'));

    await sandbox.updateNetwork({ rules });
    expect(await variables()).toEqual(Array(4).fill(`${BUNDLE} /own.pem`));
    await sandbox.pause();
    await sandbox.connect();
    const authority = await sandbox.files.read(await output(sandbox, 'echo $NODE_EXTRA_CA_CERTS'));
    expect(authority).toMatch(/^-----BEGIN CERTIFICATE-----[^-]+-----END CERTIFICATE-----\n$/);
    expect(await sandbox.files.read('/own.pem')).toBe(`its own\n${authority}`);
    expect(await sandbox.files.read(BUNDLE)).toBe(`${rootCertificates.join('\n')}\n${authority}`);
  });

  test("Python's SDK stores a secret, and reads its rule and its proxy back", { tags: ['full'] }, async () => {
    const script = `
import json
from e2b import Sandbox, Secret
made = Secret.create('python', 'value', metadata={'a': 'b'})
randomized = Secret.create('randomized', 'value', randomized_placeholder=True)
assert made in Secret.list().next_items()
rules = {'model.test': [{'transform': {'headers': {'X-Key': Secret.fill(made), 'X-Other': Secret.fill(randomized)}}}]}
proxy = {'address': 'proxy.test:1080', 'username': 'u', 'password': 'p', 'tls': True}
sandbox = Sandbox.create(network={'rules': rules, 'egress_proxy': proxy})
print(json.dumps(sandbox.get_info().network))`;
    const env = { ...server.env, E2B_API_KEY: blue.key };
    const { stdout } = await execa(await pythonWithSdk(), ['-c', script], { env });
    expect(stdout).not.toContain('X-Other');
    expect(JSON.parse(stdout)).toMatchObject({
      rules: { 'model.test': [{ transform: { headers: { 'X-Key': '${e2b.secrets.python}' } } }] },
      egress_proxy: { address: 'proxy.test:1080', username: 'u', tls: {} },
    });
  });

  test('a guest that cannot take the authority still starts, under its policy', async () => {
    server.steps.fail('agent.write');
    const sandbox = await Sandbox.create({ ...red.options, network: { rules } });
    expect(enforcedFor(sandbox)).toEqual({ rules, teamId: red.id });
    await server.untilLogged('could not install the certificate authority');
  });

  const at = (address, others) => ({ egressProxy: { address, ...others } });
  test.each([
    ['host:port', at('proxy.test')],
    ['host:port', at('proxy.test:0')],
    ['host:port', at('socks5://proxy.test:1080')],
    ['public IPv4 address', at('private.test:1080')],
    ['public IPv4 address', at(`127.0.0.1:1080`)],
    ['needs a username', at('proxy.test:1080', { password: 'hush' })],
    ['255 bytes', at('proxy.test:1080', { username: 'u', password: 'hush'.repeat(64) })],
    ['no other field', at('proxy.test:1080', { tls: { enabled: false, serverName: 'a.test' } })],
    ['PEM', at('proxy.test:1080', { tls: { enabled: true, caCert: 'hush' } })],
    ['8192 bytes', at('proxy.test:1080', { tls: { enabled: true, caCert: rootCertificates.join('\n') } })],
    ['insecure', at('proxy.test:1080', { tls: { enabled: true, insecure: true } })],
    ["secret's name", { rules: { 'a.test': [{ transform: { headers: { a: 'hush${e2b.secrets.' } } }] } }],
    ['__proto__', JSON.parse('{"rules": {"a.test": [{"transform": {"headers": {"__proto__": "hush"}}}]}}')],
  ])('a create gets a 400 that says %s', async (words, network) => {
    const { body } = await red.api('POST', '/v2/sandboxes', { templateID: 'base', network });
    expect(body).toMatchObject({ code: 400, message: expect.stringContaining(words) });
    expect(body.message).not.toContain('hush');
  });

  test("a proxy may be in a range that the operator allows, and Python's nulls mean nothing", async () => {
    const egressProxy = { address: 'allowed.test:1080', username: null, tls: { enabled: false } };
    const network = { egressProxy, rules: { 'a.test': [{ transform: null }] } };
    const { sandboxID } = (await red.api('POST', '/v2/sandboxes', { templateID: 'base', network })).body;
    expect((await red.api('GET', `/sandboxes/${sandboxID}`)).body.network).toEqual({
      allowPublicTraffic: true,
      egressProxy: { address: 'allowed.test:1080' },
      rules: { 'a.test': [{}] },
    });
  });
});
