/**
 * Real guests call a mock of a model's API, with a key that they never hold. Later tests build on earlier ones.
 * @module-tag again
 */
import { globSync } from 'node:fs';
import { join } from 'node:path';
import { Sandbox, Secret } from 'e2b';
import { execa } from 'execa';
import { afterAll, beforeAll, expect, test } from 'vitest';
import { PROXY, PROXY_LOGIN, startModelApi } from '../support/model-api.ts';
import { startOutside } from '../support/outside.ts';
import { eventually, output, requireNoRouteOut, TestServer } from '../support/server.ts';
import { LONG_LIVED } from '../support/size.ts';
import { addTeam } from '../support/teams.ts';
import { pythonWithSdk } from '../support/toolchain.ts';
import { filesWith, marker, textOf, textsInMemory } from '../support/traces.ts';

const [KEY, LITERAL, CONTROL] = [marker(), marker(), marker()];
const SLOW = { timeoutMs: 200_000 };
const CURL = 'curl -sS https://model.test';
const rules = {
  'model.test': [{ transform: { headers: { Authorization: `Bearer ${Secret.fill('key')}`, 'X-Key': LITERAL } } }],
};

let server, outside, model, team, sandbox;

beforeAll(async () => {
  requireNoRouteOut();
  [outside, model] = await Promise.all([startOutside(), startModelApi()]);
  server = await TestServer.withBase({
    AENV_DNS_SERVERS: outside.resolver,
    AENV_EGRESS_CA: model.authority.cert,
    AENV_LOG_LEVEL: 'debug',
  });
  team = await addTeam(server, 'red');
  await Secret.create('key', KEY, team.options);
});

afterAll(async () => {
  await server?.destroy();
  await Promise.all([outside?.stop(), model?.stop()]);
});

/** Each command must get its answer, and the API the key. */
async function expectCalls(caller, ...commands) {
  await model.call('forget');
  for (const command of commands) expect(await output(caller, command, SLOW), command).toBe('a completion');
  const headers = { authorization: `Bearer ${KEY}`, 'x-key': LITERAL };
  expect(await model.requests()).toMatchObject(commands.map(() => ({ headers })));
}

test('curl, Python and Node call the API with no change, also when the rule comes later', async () => {
  sandbox = await Sandbox.create({ ...LONG_LIVED, ...team.options, metadata: { control: CONTROL } });
  // The Python SDK's own httpx, and with it a certifi that knows only the public authorities.
  const [packages] = globSync(join(await pythonWithSdk(), '../../lib/python*/site-packages'));
  const names = ['httpx', 'httpcore', 'h11', 'idna', 'certifi'];
  const tar = await execa('tar', ['-c', '-C', packages, ...names], { encoding: 'buffer' });
  await sandbox.files.write('packages.tar', new Blob([tar.stdout]));
  await output(sandbox, 'tar -xf packages.tar && cp -r certifi /usr/local/lib/python3*/dist-packages', SLOW);

  await sandbox.updateNetwork({ rules });
  const withCertifi = `import certifi, ssl, urllib.request as r
print(r.urlopen("https://model.test", context=ssl.create_default_context(cafile=certifi.where())).read().decode())`;
  await expectCalls(
    sandbox,
    `${CURL} -H 'Authorization: Bearer ${CONTROL}'`,
    `python3 -c 'import httpx; print(httpx.post("https://model.test", json={}, timeout=None).text)'`,
    // Without the variables, as a process that the template has started.
    `env -i /usr/bin/python3 -I -c '${withCertifi}'`,
    // With Node's own list of authorities, which Debian's build does not use unless told.
    `node --use-bundled-ca -e 'require("https").get("https://model.test", (answer) => answer.pipe(process.stdout))'`,
  );
});

test("the key is nowhere in the guest's memory or disk, its snapshot, its history or the log", async () => {
  const texts = [KEY, LITERAL, CONTROL];
  await output(sandbox, `echo ${CONTROL} > control && sync`);
  expect(textsInMemory(server.vmmOf(sandbox.sandboxId), texts, 64 << 20)).toEqual([CONTROL]);

  await sandbox.pause();
  await eventually(async () => {
    const { body } = await team.api('GET', `/sandboxes/${sandbox.sandboxId}`);
    return body.durability === 'durable';
  }, 200_000);
  // The host's layers are not compressed. There is one for the disk, and one for the memory.
  const withControl = await filesWith(server.home, CONTROL);
  expect(withControl.filter((path) => path.includes('/host/layers/')).length).toBeGreaterThanOrEqual(2);
  for (const place of ['/store/layers/', '/store/records/', '/temporal/']) {
    expect(withControl).toContainEqual(expect.stringContaining(place));
  }
  expect(await filesWith(server.home, KEY, LITERAL)).toEqual([]);

  const history = textOf((await server.workflow(sandbox.sandboxId).fetchHistory()).events);
  expect(texts.filter((text) => history.includes(text))).toEqual([CONTROL]);
  expect([...texts, sandbox.sandboxId].filter((text) => server.log.includes(text))).toEqual([sandbox.sandboxId]);
});

test(
  'a fork calls it too, also after a restart of the server and through a proxy, until the secret is deleted',
  { tags: ['full'] },
  async () => {
    await sandbox.connect();
    const [fork] = await sandbox.fork(LONG_LIVED);
    await sandbox.kill();
    await expectCalls(fork, CURL);

    const egressProxy = { address: PROXY.withTls, ...PROXY_LOGIN, tls: { caCert: model.authority.pem.cert } };
    await fork.updateNetwork({ rules, egressProxy });
    const vmm = server.vmmOf(fork.sandboxId);
    await server.stop('SIGKILL');
    await server.start();
    await expectCalls(fork, CURL);
    expect([server.vmmOf(fork.sandboxId), await model.tunnels()]).toEqual([vmm, ['model.test:443']]);

    await Secret.destroy('key', team.options);
    expect(JSON.parse(await output(fork, CURL, SLOW))).toMatchObject({
      code: 502,
      message: expect.stringContaining('the secret key, which does not exist'),
    });
    expect(await model.requests()).toHaveLength(1);
  },
);

test("a rule at create works, and cannot name another team's secret", async () => {
  await Secret.create('key', KEY);
  const withoutSecrets = await addTeam(server, 'blue');
  const [own, others] = await Promise.all(
    [{}, withoutSecrets.options].map((options) => Sandbox.create({ ...options, network: { rules } })),
  );
  await expectCalls(own, CURL);
  expect(await output(others, CURL, SLOW)).toContain('does not exist');
});
