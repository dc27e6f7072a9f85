// One attempt at a delivery. Every address that is dialled is a listener of this test, in its own network namespace.
import { execFileSync } from 'node:child_process';
import { createSocket } from 'node:dgram';
import { randomUUID } from 'node:crypto';
import { Resolver } from 'node:dns/promises';
import { once } from 'node:events';
import { getCACertificates, setDefaultCACertificates } from 'node:tls';
import { pino } from 'pino';
import { beforeAll, expect, onTestFinished, test, vi } from 'vitest';
import { AddressPolicy, servicesOf } from '../../api/webhooks/addresses.ts';
import { post } from '../../api/webhooks/post.ts';
import { AT_ONCE, WebhookSender } from '../../api/webhooks/sender.ts';
import { Database } from '../../db/database.ts';
import { ClusterSecret } from '../../domain/secrets.ts';
import { DirectoryStore } from '../../store/directory-store.ts';
import { Webhooks } from '../../store/webhooks.ts';
import { temporalClient } from '../../temporal/connection.ts';
import { Certificates } from '../support/certificates.ts';
import { startReceiver } from '../support/receiver.ts';
import { requireNoRouteOut } from '../support/server.ts';
import { folderWith } from '../support/setup.ts';

const ALLOWED = '127.0.0.2';
const policyOf = (allowed = [], services = []) => new AddressPolicy(allowed, async () => services);
const ip = (...args) => execFileSync('ip', args);

beforeAll(requireNoRouteOut);

async function receiverAt(address, options) {
  const receiver = await startReceiver({ address, ...options });
  onTestFinished(receiver.stop);
  return receiver;
}

/** Its name server answers each query for an A record with what `addresses` gives then. */
async function resolverOf(addresses) {
  const server = createSocket('udp4').on('message', (query, { port, address }) => {
    const question = query.subarray(12, query.indexOf(0, 12) + 5);
    const found = question.at(-3) === 1 ? addresses() : [];
    const records = found.map((text) => [0xc0, 12, 0, 1, 0, 1, 0, 0, 0, 0, 0, 4, ...text.split('.').map(Number)]);
    const header = [query[0], query[1], 0x81, 0x80, 0, 1, 0, found.length, 0, 0, 0, 0];
    server.send(Buffer.from([...header, ...question, ...records.flat()]), port, address);
  });
  await once(server.bind(0, '127.0.0.1'), 'listening');
  onTestFinished(() => void server.close());
  const resolver = new Resolver();
  resolver.setServers([`127.0.0.1:${server.address().port}`]);
  return resolver;
}

async function send(url, { addresses = () => [], ...options } = {}) {
  const [policy, resolver] = [policyOf([`${ALLOWED}/32`]), await resolverOf(addresses)];
  return post(new URL(url), { headers: {}, body: '{}', timeoutMs: 60_000, policy, resolver, ...options });
}

test('only public addresses are permitted, in whatever form', async () => {
  const closed = [
    ...['0.0.0.0', '10.1.2.3', '100.64.0.1', '127.9.9.9', '169.254.7.7', '172.16.0.1', '192.168.1.1', '224.0.0.1'],
    ...['::', '::1', 'fe80::1', 'fd00::1', 'fec0::1', 'ff02::1', '::10.1.2.3', '::ffff:10.1.2.3', '::ffff:7f00:1'],
    ...['::ffff:0:10.1.2.3', '64:ff9b::10.1.2.3', '64:ff9b:1::1', '2002:a01:203::1', '2001::1'],
  ];
  const open = ['203.0.113.9', '::ffff:203.0.113.9', '64:ff9b::203.0.113.9', '2a00::1'];
  expect(await policyOf().permitted([...closed, ...open])).toEqual(open);
});

test("the operator's ranges open just those addresses", async () => {
  const inside = ['10.1.2.3', '::ffff:10.1.2.3', 'fd00:1::5'];
  const policy = policyOf(['10.1.2.0/24', 'fd00:1::/64']);
  expect(await policy.permitted([...inside, '10.1.3.3', 'fd00:2::5', '127.0.0.1'])).toEqual(inside);
});

test("the platform's own machines are closed at public addresses too, unless they are allowed", async () => {
  const client = temporalClient({ address: '203.0.113.1:7233', namespace: 'default' });
  const services = await servicesOf({
    client,
    settings: { databaseUrl: 'postgres://a:b@203.0.113.2/aenv', s3Endpoint: 'https://[2a00::3]:9000' },
    fleet: { live: async () => [{ url: 'https://203.0.113.4:8001' }] },
  });
  const own = ['203.0.113.1', '::ffff:203.0.113.2', '2a00:0::3', '203.0.113.4'];
  expect(await policyOf([], services).permitted([...own, '203.0.113.9'])).toEqual(['203.0.113.9']);
  expect(await policyOf(['203.0.113.4/32'], services).permitted(own)).toEqual(['203.0.113.4']);

  ip('address', 'add', '203.0.113.5/32', 'dev', 'lo');
  onTestFinished(() => void ip('address', 'delete', '203.0.113.5/32', 'dev', 'lo'));
  const receiver = await receiverAt('203.0.113.5');
  expect([(await send(receiver.url)).errorClass, receiver.connections]).toEqual(['request_error', 0]);
});

test('no spelling of a closed address is dialled', async () => {
  const [four, six] = [await receiverAt('127.0.0.1'), await receiverAt('::1')];
  const hosts = ['127.0.0.1', '2130706433', '0x7f.1', '[::ffff:127.0.0.1]', 'localhost', 'a.localhost.', 'inner.test'];
  for (const url of [...hosts.map((host) => `http://${host}:${four.port}`), six.url]) {
    const outcome = await send(url, { addresses: () => ['127.0.0.1'] });
    expect(outcome, url).toEqual({
      errorClass: 'request_error',
      errorMessage: expect.stringContaining('ALLOWED_RANGES'),
    });
  }
  expect([four.connections, six.connections]).toEqual([0, 0]);
});

test('the address that was checked is the one that is dialled, whatever else DNS says', async () => {
  const allowed = await receiverAt(ALLOWED);
  const closed = await receiverAt('127.0.0.1', { port: allowed.port });
  const answers = [['127.0.0.1', ALLOWED]];
  const outcome = await send(`http://hook.test:${allowed.port}/a?b`, {
    addresses: () => answers.pop() ?? ['127.0.0.1'],
  });
  expect(outcome).toEqual({ responseHttpStatusCode: 200, responseHeaders: expect.any(String), responseBody: 'thanks' });
  expect(allowed.requests).toMatchObject([
    { path: '/a?b', headers: { host: `hook.test:${allowed.port}`, 'content-length': '2' } },
  ]);
  expect(closed.connections).toBe(0);
});

test('a redirect is a failure, and is not followed', async () => {
  const [receiver, other] = [await receiverAt(ALLOWED), await receiverAt(ALLOWED)];
  receiver.respond = (res) => res.writeHead(307, { location: other.url }).end();
  expect(await send(receiver.url)).toMatchObject({ errorClass: 'http_error', responseHttpStatusCode: 307 });
  expect(other.connections).toBe(0);
});

test("a receiver's certificate must be trusted, and be for the URL's name", async () => {
  const [certificates, usual] = [new Certificates(), getCACertificates()];
  onTestFinished(() => (certificates.remove(), setDefaultCACertificates(usual)));
  const { pem } = certificates.make('hook', { names: 'DNS:hook.test' });
  const receiver = await receiverAt(ALLOWED, { tls: pem });
  const to = (name) => send(`https://${name}:${receiver.port}`, { addresses: () => [ALLOWED] });
  expect((await to('hook.test')).errorMessage).toContain('SELF_SIGNED');
  setDefaultCACertificates([pem.cert]);
  expect((await to('other.test')).errorMessage).toContain('ALTNAME');
  expect(receiver.requests).toEqual([]);
  expect((await to('hook.test')).responseHttpStatusCode).toBe(200);
});

test('a receiver that misbehaves ends the attempt, and little of its answer is kept', async () => {
  const receiver = await receiverAt(ALLOWED);
  const outcomeOf = (respond, options) => ((receiver.respond = respond), send(receiver.url, options));
  expect((await outcomeOf(() => undefined, { timeoutMs: 200 })).errorClass).toBe('timeout');
  const stop = new AbortController();
  expect((await outcomeOf(() => stop.abort(), { signal: stop.signal })).errorClass).toBe('canceled');
  expect((await outcomeOf((res) => res.destroy())).errorClass).toBe('transport_error');
  expect((await outcomeOf((res) => res.socket.end('nonsense\r\n\r\n'))).errorClass).toBe('transport_error');
  const upgrade = 'HTTP/1.1 101 Switching\r\nconnection: upgrade\r\nupgrade: x\r\n\r\n';
  expect((await outcomeOf((res) => res.socket.write(upgrade))).errorClass).toBe('transport_error');
  const endless = await outcomeOf((res) => res.write('x'.repeat(1 << 20)));
  expect([endless.errorClass, endless.responseBody.length]).toEqual([undefined, 1024]);
  const broken = await outcomeOf((res) => res.write('half', () => res.destroy()));
  expect([broken.errorClass, broken.responseHttpStatusCode]).toEqual([undefined, 200]);
  expect((await send('http://unknown.test')).errorClass).toBe('dns_error');
  receiver.stop();
  expect((await send(receiver.url)).errorMessage).toContain('ECONNREFUSED');
});

async function senderWithStore() {
  const home = await folderWith();
  const [store, secret, database] = [new DirectoryStore(home), new ClusterSecret('a'), await Database.open({ home })];
  onTestFinished(() => database.close());
  const [policy, logger] = [policyOf([`${ALLOWED}/32`]), pino({ level: 'silent' })];
  const sender = new WebhookSender({ webhooks: new Webhooks(store, secret), policy, database, secret, logger });
  // As on another API server.
  const webhooks = new Webhooks(store, secret);
  const type = 'sandbox.lifecycle.created';
  return {
    store,
    webhooks,
    add: (teamId, { url }) =>
      webhooks.add(teamId, { name: 'a', url, events: [type], enabled: true, signatureSecret: 'a' }),
    attempt: ({ id, teamId, revision }) =>
      sender.attempt({ webhookId: id, revision, event: { id: randomUUID(), type, sandbox_team_id: teamId } }),
  };
}

test('receivers that hang hold only so many attempts, of one webhook and of one team', async () => {
  const { add, attempt, store } = await senderWithStore();
  const [hanging, quick, team] = [await receiverAt(ALLOWED), await receiverAt(ALLOWED), randomUUID()];
  const held = [];
  hanging.respond = (res) => held.push(res);
  const webhooks = [];
  while (webhooks.length * AT_ONCE.webhook < AT_ONCE.team) webhooks.push(await add(team, hanging));
  const [sibling, foreign] = [await add(team, quick), await add(randomUUID(), quick)];
  const reads = vi.spyOn(store, 'get');
  const fill = (webhook) => Array.from({ length: AT_ONCE.webhook }, () => attempt(webhook));

  const waiting = fill(webhooks[0]);
  expect(await attempt(webhooks[0])).toBe('put-off');
  expect(reads).toHaveBeenCalledTimes(1);
  expect(await attempt(sibling)).toBe('delivered');
  waiting.push(...webhooks.slice(1).flatMap(fill));
  expect(await attempt(sibling)).toBe('put-off');
  expect(await attempt(foreign)).toBe('delivered');
  await expect.poll(() => held.length).toBe(AT_ONCE.team);
  for (const res of held) res.end();
  await Promise.all(waiting);
  expect(await attempt(sibling)).toBe('delivered');
});

test('an event goes by the registration of its time or a later one, and nowhere once its team is removed', async () => {
  const { add, attempt, webhooks } = await senderWithStore();
  const [old, moved] = [await receiverAt(ALLOWED), await receiverAt(ALLOWED)];
  const webhook = await add(randomUUID(), old);
  await attempt(webhook);
  await attempt(await webhooks.update(webhook.teamId, webhook.id, { url: moved.url }));
  expect([old.requests.length, moved.requests.length]).toEqual([1, 1]);
  await webhooks.removeTeam(webhook.teamId);
  await expect.poll(() => attempt(webhook)).toBe('unwanted');
});

test('a process finds that webhooks are in use with one look at the store, and looks again only after a while', async () => {
  const { add, store } = await senderWithStore();
  const [early, late] = [1, 2].map(() => new Webhooks(store, new ClusterSecret('a')));
  expect(await early.inUse()).toBe(false);
  await add(randomUUID(), { url: 'http://hook.test' });
  const clock = vi.spyOn(performance, 'now').mockReturnValue(0);
  onTestFinished(() => clock.mockRestore());
  expect([await early.inUse(), await late.inUse()]).toEqual([false, true]);
  clock.mockReturnValue(1e9);
  expect(await early.inUse()).toBe(true);
});
