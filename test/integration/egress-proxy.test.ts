// The SOCKS5 egress proxy, through a real slot and the host's firewall.
import { randomUUID } from 'node:crypto';
import { once } from 'node:events';
import { expect, test } from 'vitest';
import { parseRange } from '../../util/address-range.ts';
import { egressRig, received } from '../support/egress-rig.ts';
import { GREETER_PORT, PROXY, PROXY_LOGIN } from '../support/model-api.ts';
import { ALLOWED, HOST, MODEL, OTHER_PUBLIC, PRIVATE, PUBLIC } from '../support/outside.ts';

const OPEN = { address: PROXY.open };
const GREETED = 'greeting;got hi';

/** What comes back for `hi`. The mock's proxies lead to its greeter, whatever they are asked for. */
const greet = ({ dial }, to = { host: MODEL, port: GREETER_PORT }) =>
  dial(to).then(
    (socket) => received(socket.end('hi')),
    () => '',
  );

test('all TCP goes through the proxy, after the lists, and UDP does not', async () => {
  const rig = await egressRig();
  const { model, guest, host, enforce, client, dial } = rig;
  const direct = await dial({ port: GREETER_PORT });
  await enforce({ proxy: OPEN, denyOut: [OTHER_PUBLIC] });
  expect(await received(direct.end('hi'))).toBe('greeting;');

  const ports = [80, 8080, 1080, 53];
  for (const port of ports) expect(await greet(rig, { host: PUBLIC, port })).toBe(GREETED);
  for (const closed of [OTHER_PUBLIC, PRIVATE, HOST]) expect(await greet(rig, { host: closed, port: 80 })).toBe('');
  const theirs = { ca: model.authority.pem.cert };
  expect((await (await client('h2', 'model.test', theirs)).send('/')).status).toBe(200);
  expect(await model.tunnels()).toEqual([...ports.map((port) => `${PUBLIC}:${port}`), `${MODEL}:443`]);

  expect(await guest.resolve('a.test')).toBe(PUBLIC);
  await guest.sendDatagram(PUBLIC, 8080);
  await expect.poll(() => host.curl(`${PUBLIC}/datagrams`)).toBe('1');

  await model.call('forget');
  await enforce({ proxy: OPEN, denyOut: ['0.0.0.0/0'], allowOut: ['model.test'] });
  const byName = await client('h2', 'model.test', theirs);
  expect((await byName.send('/')).status).toBe(200);
  await expect(client('h2', 'model.plain.test', theirs)).rejects.toThrow();
  expect(await greet(rig)).toBe('');
  expect(await model.tunnels()).toEqual(['model.test:443']);

  await Promise.all([once(byName.socket, 'close'), enforce({})]);
  expect(await greet(rig)).toBe(GREETED);
  expect(await model.tunnels()).toHaveLength(1);
});

test('a proxy that fails in any way fails the connection', async () => {
  const rig = await egressRig();
  const { model, enforce, host } = rig;
  const caCert = model.authority.pem.cert;
  const withTls = (tls, address = PROXY.withTls) => ({ address, ...PROXY_LOGIN, tls });
  const working = [
    { address: PROXY.withLogin, ...PROXY_LOGIN },
    { address: PROXY.open, ...PROXY_LOGIN },
    withTls({ caCert }),
    withTls({ caCert, serverName: 'model.test' }, `${MODEL}:1082`),
  ];
  for (const proxy of working) {
    await enforce({ proxy });
    expect(await greet(rig), JSON.stringify(proxy)).toBe(GREETED);
  }
  expect(await greet(rig, { host: MODEL, port: 9 })).toBe('');
  expect(await model.tunnels()).toEqual([...working.map(() => `${MODEL}:${GREETER_PORT}`), `${MODEL}:9`]);

  await model.call('forget');
  const failing = [
    { address: `${MODEL}:1` },
    { address: `${MODEL}:${GREETER_PORT}` },
    { address: PROXY.withLogin },
    { address: PROXY.withLogin, ...PROXY_LOGIN, password: 'wrong' },
    // The operator's own authorities vouch for no proxy.
    withTls({}),
    withTls({ caCert, serverName: 'model.impostor.test' }),
    withTls({ caCert }, `${MODEL}:1082`),
    withTls({ caCert, serverName: 'model.test' }, PROXY.withLogin),
    { address: `${HOST}:9000` },
    { address: 'loopback.test:9000' },
  ];
  for (const proxy of failing) {
    await enforce({ proxy });
    expect(await greet(rig), JSON.stringify(proxy)).toBe('');
  }
  expect([await model.tunnels(), await host.call('visits')]).toEqual([[], 0]);
});

test('header rules come before the proxy, which a private range can hold only if the operator allows it', async () => {
  const { model, enforce, client } = await egressRig({ allowedRanges: [parseRange(ALLOWED)] });
  const ruled = { teamId: randomUUID(), rules: { 'model.test': [{ transform: { headers: { 'x-key': 'k' } } }] } };
  async function send(proxy, lists, protocol = 'http/1.1') {
    await enforce({ ...ruled, ...lists, proxy });
    return (await (await client(protocol, 'model.test')).send('/')).text;
  }
  const secured = { address: PROXY.withTls, ...PROXY_LOGIN, tls: { caCert: model.authority.pem.cert } };
  expect([await send(OPEN), await send(secured, {}, 'h2')]).toEqual(['a completion', 'a completion']);
  // The proxy's own look-up could lead to a denied address.
  expect(await send(OPEN, { denyOut: [PUBLIC] })).toBe('a completion');
  expect(await model.tunnels()).toEqual(['model.test:443', 'model.test:443', `${MODEL}:443`]);

  expect(await send({ address: PROXY.withLogin, username: 'nobody' })).toContain('it refused the login');
  // A web server listens at both, and only the one that is reached can say that it is no proxy.
  expect(await send({ address: 'private.test:8080' })).toContain('The egress proxy cannot be reached');
  expect(await send({ address: 'allowed.test:8080' })).toContain('it does not speak SOCKS5');
  expect((await model.requests()).map(({ headers }) => headers['x-key'])).toEqual(['k', 'k', 'k']);
});
