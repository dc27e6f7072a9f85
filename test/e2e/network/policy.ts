// Outbound policy, on the server of network.test.ts.
import { once } from 'node:events';
import { createServer } from 'node:http';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { ALL_TRAFFIC, Sandbox, Template } from 'e2b';
import { beforeAll, expect, onTestFinished, test } from 'vitest';
import { GUEST_NETWORK } from '../../../domain/guest.ts';
import { readSecret } from '../../../store/home.ts';
import { ALLOWED, HOST, OTHER_PUBLIC, PRIVATE, PUBLIC } from '../../support/outside.ts';
import { AenvProcess, eventually, freePort, output, WITH_POOL } from '../../support/server.ts';
import { LONG_LIVED } from '../../support/size.ts';
import { OUTLASTS_SILENCE, SILENCE_SECONDS, started } from './waits.ts';

export function policyTests(world) {
  let server;
  let outside;
  beforeAll(() => void ({ server, outside } = world()));

  /** A worker that joins the server, until the test ends. */
  async function addHost() {
    const host = new AenvProcess();
    onTestFinished(() => host.destroy());
    host.settings = {
      AENV_HOME: host.home,
      AENV_STORE: join(server.home, 'store'),
      AENV_CLUSTER_SECRET: await readSecret(server.home, 'cluster-secret'),
      AENV_DNS_SERVERS: outside.resolver,
      AENV_WORKER_PORT: await freePort(),
      TEMPORAL_ADDRESS: server.env.TEMPORAL_ADDRESS,
    };
    host.spawn('worker');
    await host.untilLogged('is ready at');
    return host;
  }

  const REFUSED = 'status 7';
  const UNRESOLVED = 'status 6';
  const RESET = 'status 56';
  const TLS_RESET = 'status 35';

  /** `expected` gives for each target the address that answers, or curl's status. One curl, as it is slow to start. */
  async function expectReach(sandbox, expected) {
    const each = Object.keys(expected).map((target) => `-sk -m 20 -w ' status %{exitcode}\\n' ${target}/self`);
    const lines = (await output(sandbox, `curl ${each.join(' --next ')} || true`)).split('\n');
    const outcomes = lines.map((line) => line.replace(' status 0', '').trim());
    expect(Object.fromEntries(Object.keys(expected).map((target, at) => [target, outcomes[at]]))).toEqual(expected);
  }

  let sandbox;
  const NAMES = { allowOut: ['API.test', '*.wild.test'], denyOut: [ALL_TRAFFIC] };
  const expectNamesOnly = (copy) =>
    expectReach(copy, {
      'https://api.test': PUBLIC,
      'else.test': UNRESOLVED,
      [`--resolve else.test:443:${PUBLIC} https://else.test`]: TLS_RESET,
      [`${PUBLIC}:8080`]: REFUSED,
    });

  test('a sandbox without internet access reaches nothing, not even DNS, until an empty update', async () => {
    sandbox = await Sandbox.create({ ...LONG_LIVED, allowInternetAccess: false });
    await expectReach(sandbox, { [PUBLIC]: REFUSED, 'api.test': UNRESOLVED });
    expect((await sandbox.getInfo()).allowInternetAccess).toBe(false);
    await sandbox.updateNetwork({});
    await expectReach(sandbox, { [PUBLIC]: PUBLIC, 'api.test': PUBLIC });
  });

  test("no policy opens the host's services, Temporal among them", async () => {
    await sandbox.updateNetwork({ allowOut: [ALL_TRAFFIC] });
    const { AENV_PORT, AENV_TEMPORAL_PORT, AENV_TEMPORAL_UI_PORT } = server.settings;
    // The server's own listen on loopback only, which a fleet's do not.
    const service = createServer((_req, res) => res.end('the host')).listen(0, '0.0.0.0');
    onTestFinished(() => service.close());
    await once(service, 'listening');
    const ports = [AENV_PORT, AENV_TEMPORAL_PORT, AENV_TEMPORAL_UI_PORT, service.address().port];
    const targets = [GUEST_NETWORK.gateway, HOST].flatMap((address) => ports.map((port) => `${address}:${port}`));
    await expectReach(sandbox, { [PUBLIC]: PUBLIC, ...Object.fromEntries(targets.map((target) => [target, REFUSED])) });
  });

  test("allowOut wins over denyOut, and not over the operator's closed ranges", async () => {
    await sandbox.updateNetwork({ denyOut: ['203.0.113.0/24', PUBLIC, '::/0'] });
    await expectReach(sandbox, { [PUBLIC]: REFUSED, 'other.test': OTHER_PUBLIC });
    const network = { allowOut: ['203.0.113.0/24', PRIVATE], denyOut: [ALL_TRAFFIC] };
    await sandbox.updateNetwork(network);
    await expectReach(sandbox, { [PUBLIC]: PUBLIC, [OTHER_PUBLIC]: REFUSED, [PRIVATE]: REFUSED });
    expect((await sandbox.getInfo()).network).toMatchObject(network);
  });

  test("names and wildcards open HTTP and TLS to those names' servers only", async () => {
    const service = createServer((_req, res) => res.end('the host')).listen(80, '0.0.0.0');
    onTestFinished(() => service.close());
    await once(service, 'listening');
    await sandbox.updateNetwork(NAMES);
    await expectReach(sandbox, {
      'api.test': PUBLIC,
      'https://other.a.wild.test': OTHER_PUBLIC,
      'wild.test': UNRESOLVED,
      [`-H 'Host: wild.test' ${PUBLIC}`]: RESET,
      [`--resolve notapi.test:443:${PUBLIC} https://notapi.test`]: TLS_RESET,
      'api.test:8080': REFUSED,
      [PUBLIC]: RESET,
      [`-H 'Host: api.test' ${OTHER_PUBLIC}`]: PUBLIC,
      'allowed.wild.test': ALLOWED,
      ...Object.fromEntries(
        ['private', 'host', 'loopback'].map((kind) => [`-H 'Host: ${kind}.wild.test' ${PUBLIC}`, RESET]),
      ),
    });
  });

  test('dnsServers takes the place of the built-in resolver, and names work without one', async () => {
    await sandbox.updateNetwork({ ...NAMES, dnsServers: [OTHER_PUBLIC] });
    await expectReach(sandbox, {
      'api.test': UNRESOLVED,
      [`${OTHER_PUBLIC}:8080`]: OTHER_PUBLIC,
      [`--resolve api.test:443:${PUBLIC} https://api.test`]: PUBLIC,
    });
  });

  test('an update cuts the open connections that it denies, and keeps the others', async () => {
    await sandbox.updateNetwork(NAMES);
    const [kept, cut] = await Promise.all(
      ['api.test', 'a.wild.test'].map((name) => started(sandbox, `curl -sN ${name}/hold`)),
    );
    await sandbox.updateNetwork({ ...NAMES, allowOut: ['api.test'] });
    await expect(cut.wait()).rejects.toMatchObject({ stdout: 'held\n' });
    await sandbox.updateNetwork({});
    await (await fetch(`http://${PUBLIC}/release`)).text();
    expect((await kept.wait()).stdout).toBe('held\nreleased');
  });

  test(
    'an allowed host may answer late, and a connection may wait before its first request',
    OUTLASTS_SILENCE,
    async () => {
      await sandbox.updateNetwork({ ...NAMES, allowOut: ['api.test', OTHER_PUBLIC] });
      const early = `exec 3<>/dev/tcp/api.test/80; echo open; sleep ${SILENCE_SECONDS}
      printf 'GET /self HTTP/1.0\\r\\nHost: api.test\\r\\n\\r\\n' >&3; tail -1 <&3`;
      const commands = [early, 'curl -skN https://api.test/hold', `curl -sN ${OTHER_PUBLIC}/hold`];
      const handles = await Promise.all(commands.map((command) => started(sandbox, command)));
      await sleep(SILENCE_SECONDS * 1000);
      await (await fetch(`http://${PUBLIC}/release`)).text();
      const results = await Promise.all(handles.map((handle) => handle.wait()));
      expect(results.map(({ stdout }) => stdout)).toEqual([`open\n${PUBLIC}`, 'held\nreleased', 'held\nreleased']);
    },
  );

  test('a policy holds in a machine that boots', { tags: ['full'] }, async () => {
    const booted = await Sandbox.create({ network: { denyOut: [PUBLIC] } });
    await server.api('POST', `/sandboxes/${booted.sandboxId}/pause`, { memory: false });
    await booted.connect();
    await expectReach(booted, { [PUBLIC]: REFUSED, [OTHER_PUBLIC]: OTHER_PUBLIC });
    await booted.kill();
  });

  test(
    'a policy set while paused holds after a resume, in a fork, and after kill -9 of the server',
    { tags: ['full'] },
    async () => {
      await sandbox.pause();
      await sandbox.updateNetwork(NAMES);
      await sandbox.connect();
      const [fork] = await sandbox.fork();
      await Promise.all([sandbox, fork].map(expectNamesOnly));
      await sandbox.kill();

      await server.stop('SIGKILL');
      Object.assign(server.settings, WITH_POOL);
      await server.start();
      await expectNamesOnly(fork);
      await fork.updateNetwork({});
      await expectReach(fork, { [`${PUBLIC}:8080`]: PUBLIC });
      await fork.kill();
    },
  );

  test(
    'a policy holds from the first packet: cold, warm, resumed, forked and on another host',
    { tags: ['full'], timeout: 300_000 },
    async () => {
      const sender = `socket S, PF_INET, SOCK_DGRAM, 0; open F, ">/tmp/sending";
      send(S, "x", 0, sockaddr_in(8080, inet_aton("${PUBLIC}"))), select(undef, undef, undef, 0.02) while 1`;
      const template = Template()
        .fromTemplate('base')
        .setStartCmd(`perl -MSocket -e '${sender}'`, 'until [ -e /tmp/sending ]; do sleep 0.1; done');
      const { buildId } = await Template.build(template, 'sender', { cpuCount: 1, memoryMB: 256 });
      await server.temporal.workflow.getHandle(`build/${buildId}`).result();
      const datagrams = async () => Number(await (await fetch(`http://${PUBLIC}/datagrams`)).text());
      const fromTheBuild = await datagrams();

      const create = () => Sandbox.create('sender', { ...LONG_LIVED, network: NAMES });
      for (const cold of [await create(), await create()]) await cold.kill();
      await eventually(async () => (await server.node()).load.warmCount > 0);
      const waiting = server.processes().map(({ pid }) => pid);
      const warm = await create();
      expect(waiting).toContain(server.vmmOf(warm.sandboxId));
      await expectNamesOnly(warm);
      const { id: firstHost } = await server.node();
      const joining = addHost();
      await warm.pause();
      await warm.connect();
      const [fork] = await warm.fork(LONG_LIVED);
      await warm.kill();

      const secondHost = await joining;
      await server.api('POST', `/nodes/${firstHost}/drain`);
      await eventually(() => secondHost.vmmOf(fork.sandboxId));
      await expectNamesOnly(fork);
      expect(await datagrams()).toBe(fromTheBuild);
      await fork.updateNetwork({});
      await eventually(async () => (await datagrams()) > fromTheBuild);
      await fork.kill();
    },
  );

  test.each([
    ['allowOut.0', { allowOut: ['203.0.113.2 } accept'] }],
    ['allowOut.1', { allowOut: ['a.test', '203.0.113.256'] }],
    ['allowOut.0', { allowOut: ['a.*.test'] }],
    ['denyOut.0', { denyOut: ['a.test'] }],
    ['dnsServers.0', { dnsServers: ['203.0.113.0/24'] }],
    ['maskRequestHost', { maskRequestHost: 'a\r\nb: c' }],
    ['httpsPorts', { httpsPorts: [49983] }],
    ['rules', { rules: { '*': [{ transform: { headers: { a: 'b' } } }] } }],
    ['egressProxy.address', { egressProxy: { address: 'private.test:1080' } }],
  ])('a create or an update gets a 400 that says %s', async (words, network) => {
    const create = await server.api('POST', '/v2/sandboxes', { templateID: 'base', network });
    const update = await server.api('PUT', `/sandboxes/${'a'.repeat(20)}/network`, network);
    const refusal = { code: 400, message: expect.stringContaining(words) };
    expect([create.body, update.body]).toMatchObject([refusal, refusal]);
  });
}
