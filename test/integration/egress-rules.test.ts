// Header rules, from a guest's connection to the server's, through a real slot and the host's firewall.
import { createHash, randomBytes, randomUUID } from 'node:crypto';
import { once } from 'node:events';
import { writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { text } from 'node:stream/consumers';
import { describe, expect, test } from 'vitest';
import { keys } from '../../store/keys.ts';
import { egressRig, received } from '../support/egress-rig.ts';
import { HOST, MODEL, PRIVATE, PUBLIC } from '../support/outside.ts';

const [TEAM, OTHER_TEAM] = [randomUUID(), randomUUID()];
const KEY = 'sk-of-the-model';
const EVERYTHING = '0.0.0.0/0';

const rule = (headers) => [{ transform: { headers } }];
const WITH_KEY = rule({ Authorization: 'Bearer ${e2b.secrets.Key}', 'X-Plain': ' é ${other} ' });
const policy = (rules = { 'model.test': WITH_KEY }, lists = {}) => ({ teamId: TEAM, rules, ...lists });

async function rigWith(egress) {
  const rig = await egressRig();
  await Promise.all([rig.secrets.create(TEAM, 'key', { value: KEY }), rig.enforce(egress)]);
  return rig;
}

describe.each(['http/1.1', 'h2'])('in %s', (protocol) => {
  test("a rule's headers replace the guest's, with each secret as it is now", async () => {
    const { model, secrets, client, storeFolder } = await rigWith(policy());
    const send = async (...args) => (await client(protocol, 'model.test')).send(...args);
    const content = randomBytes(3 << 20);
    const headers = { authorization: 'mine', 'x-own': '${e2b.secrets.key}', 'x-forwarded-host': 'api.test' };
    expect(await send('/v1?a=b', { method: 'POST', headers, content })).toMatchObject({ text: 'a completion' });
    const [seen] = await model.requests();
    expect(seen).toMatchObject({
      url: '/v1?a=b',
      httpVersion: protocol === 'h2' ? '2.0' : '1.1',
      sha256: createHash('sha256').update(content).digest('hex'),
      headers: { authorization: `Bearer ${KEY}`, 'x-own': '${e2b.secrets.key}' },
    });
    expect(Buffer.from(seen.headers['x-plain'], 'latin1').toString()).toBe('é ${other}');
    expect(seen.rawHeaders.join()).not.toMatch(/mine|api\.test/);

    await secrets.update(TEAM, 'key', { value: 'the-next' });
    await send('/');
    expect((await model.requests())[1].headers.authorization).toBe('Bearer the-next');

    const refused = (status, words) => ({ status, text: expect.stringContaining(words) });
    await secrets.update(TEAM, 'key', { value: 'a\r\nX-Injected: b' });
    expect(await send('/')).toMatchObject(refused(502, 'The secret key has a line end'));
    await secrets.update(TEAM, 'key', { value: 'x'.repeat(64 << 10) });
    expect(await send('/')).toMatchObject(refused(502, 'over 64 KiB'));
    await Promise.all([secrets.delete(TEAM, 'key'), secrets.create(OTHER_TEAM, 'key', { value: 'theirs' })]);
    expect(await send('/')).toMatchObject(refused(502, 'the secret key, which does not exist'));
    writeFileSync(join(storeFolder, keys.secrets(TEAM)), 'damaged');
    await expect.poll(() => send('/')).toMatchObject(refused(503, 'cannot be read'));
    expect(await model.requests()).toHaveLength(2);
  });

  test('streams pass both ways as they come, and a break on either side reaches the other', async () => {
    const { model, client } = await rigWith(policy());
    const connect = () => client(protocol, 'model.test');
    const chunksOf = (stream) => stream.setEncoding('utf8')[Symbol.asyncIterator]();
    async function events() {
      const { body, answer } = (await connect()).open('/events');
      body.end();
      const stream = (await answer).body;
      const chunks = chunksOf(stream);
      expect((await chunks.next()).value).toBe('data: first\n\n');
      return { stream, chunks };
    }

    const whole = await events();
    await model.call('release');
    expect(await text(whole.chunks)).toBe('data: second\n\n');

    const broken = expect(text((await events()).chunks)).rejects.toThrow();
    await model.call('break');
    await broken;

    (await events()).stream.destroy();
    await expect.poll(async () => (await model.call('seen')).cancelled).toBe(1);

    const { body, answer } = (await connect()).open('/echo', { method: 'POST' });
    body.write('one');
    const echo = chunksOf((await answer).body);
    expect((await echo.next()).value).toBe('one');
    body.end('two');
    expect(await text(echo)).toBe('two');

    expect((await (await connect()).send('/large')).text).toHaveLength(16 << 20);
    expect(await (await connect()).send('/', { method: 'HEAD' })).toMatchObject({ status: 200, text: '' });
    const early = await (await connect()).send('/early', { method: 'POST', content: randomBytes(1 << 20) });
    expect(early).toMatchObject({ status: 413, text: 'too large' });
  });

  test('the headers go to no other site, and do not come back', async () => {
    const { model, client } = await rigWith(policy());
    const statusOf = async (path, options, how) =>
      (await (await client(protocol, 'model.test', how)).send(path, options)).status;
    expect(await statusOf('/', { host: 'model.plain.test' })).toBe(421);
    expect(await statusOf('/', { host: 'model.test:7000' })).toBe(421);
    expect(await statusOf('/', { method: 'TRACE' })).toBe(405);
    expect(await statusOf('/', { headers: { 'x-http-method-override': 'trace' } })).toBe(405);
    if (protocol === 'h2')
      expect(await statusOf('/', { headers: { ':authority': 'model.test', host: 'a.test' } })).toBe(421);
    else expect(await statusOf('https://model.plain.test/')).toBe(400);
    expect(await model.requests()).toEqual([]);

    // The host looks the name up itself, whatever the guest has dialled.
    expect(await statusOf('/', { host: 'MODEL.test.:443' }, { to: { host: PUBLIC } })).toBe(200);
    const redirect = await (await client(protocol, 'model.test')).send('/redirect?to=https://model.plain.test/');
    expect(redirect).toMatchObject({ status: 302, headers: { location: 'https://model.plain.test/' } });
    await (await client(protocol, 'model.plain.test', { ca: model.authority.pem.cert })).send('/');
    expect((await model.requests()).map(({ headers }) => headers.authorization)).toEqual([
      `Bearer ${KEY}`,
      `Bearer ${KEY}`,
      undefined,
    ]);
  });
});

test('HTTP/1.1 keeps its connections, but none to the server after a body, and passes upgrades', async () => {
  const { model, handshake } = await rigWith(policy());
  const head = (line, ...more) => [`${line} HTTP/1.1`, 'Host: model.test', ...more, '', ''].join('\r\n');
  async function exchange(...requests) {
    const socket = await handshake('model.test');
    socket.write(requests.join(''));
    return received(socket);
  }
  const answers = await exchange(
    head('GET /1', 'Authorization: a', 'AUTHORIZATION: b', 'Host: api.test', 'Connection: authorization'),
    `${head('GET /2', 'Content-Length: 4')}GET `,
    head('GET /3', 'Connection: close'),
  );
  expect(answers.match(/a completion/g)).toHaveLength(3);
  const [first, second, third] = await model.requests();
  expect(first.rawHeaders.filter((word) => /^(host|authorization)$/i.test(word))).toHaveLength(2);
  expect(first.headers).toMatchObject({ host: 'model.test', authorization: `Bearer ${KEY}` });
  expect([second.port === first.port, third.port === first.port]).toEqual([true, false]);

  const upgrade = ['Connection: Upgrade', 'Upgrade: websocket'];
  const socket = await handshake('model.test');
  let heard = '';
  socket.on('data', (chunk) => (heard += chunk)).write(head('GET /socket', ...upgrade));
  await expect.poll(() => heard).toMatch(/^HTTP\/1.1 101 .*hello$/s);
  socket.write('ping');
  await expect.poll(() => heard).toMatch(/helloping$/);
  expect((await model.requests())[3].headers.authorization).toBe(`Bearer ${KEY}`);

  await model.call('forget');
  expect(await exchange(head('GET /', ...upgrade, 'Content-Length: 9'))).toMatch(/^HTTP\/1.1 400/);
  expect(await exchange(head('POST /', 'Transfer-Encoding: gzip, chunked'))).toMatch(/^HTTP\/1.1 400/);
  expect(await exchange('not HTTP\r\n\r\n')).toMatch(/^HTTP\/1.1 400/);
  expect(await exchange(head('CONNECT model.plain.test:443'))).toBe('');
  expect(await exchange(head('GET /'), head('GET /', ...upgrade))).toBe('');
  expect(await exchange(...Array(100).fill(head('GET /')))).toBe('');
  expect(await model.requests()).toEqual([]);
  expect(await exchange(head('GET /', 'Connection: close'))).toContain('a completion');
});

test("HTTP/2 passes trailers and a server's goodbye, and a guest's streams are bounded", async () => {
  const { model, client } = await rigWith(policy());
  const { open, send, session } = await client('h2', 'model.test');
  const { body } = open('/trailers');
  expect((await once(body.resume(), 'trailers'))[0]['grpc-status']).toBe('0');

  const upload = open('/cut-short', { method: 'POST' });
  upload.answer.catch(() => {});
  upload.body.write('half');
  await expect.poll(model.requests).toHaveLength(2);
  upload.body.destroy(new Error('given up'));
  await send('/');
  expect((await model.requests())[1]).not.toHaveProperty('sha256');

  const held = (await open('/events').answer).body;
  await Promise.all([once(session, 'goaway'), model.call('goAway')]);
  await model.call('release');
  expect(await text(held)).toBe('data: first\n\ndata: second\n\n');

  const clients = await Promise.all(Array.from({ length: 6 }, () => client('h2', 'model.test')));
  const answers = await Promise.all(
    clients.flatMap((each) => Array.from({ length: 90 }, () => each.open('/events').answer)),
  );
  const count = (wanted) => answers.filter(({ status }) => status === wanted).length;
  expect([count(200), count(429)]).toEqual([512, 28]);
  for (const each of clients) each.session.destroy();
  await expect.poll(async () => (await (await client('h2', 'model.test')).send('/')).status).toBe(200);
});

test('a server that cannot prove its name, or is at a closed address, is sent nothing', async () => {
  const { model, client, host } = await rigWith(policy({ '*.test': WITH_KEY }));
  const reasons = {
    'model.impostor.test': 'did not prove to be model.impostor.test: Hostname/IP does not match',
    'api.test': 'did not prove to be api.test: self-signed certificate',
    'private.test': 'has no address that the sandbox may reach',
    'host.test': 'has no address that the sandbox may reach',
  };
  for (const [name, reason] of Object.entries(reasons)) {
    const answer = await (await client('http/1.1', name)).send('/');
    expect(answer).toMatchObject({ status: 502, text: expect.stringContaining(reason) });
  }
  expect([await model.requests(), await host.call('visits')]).toEqual([[], 0]);
});

test('only names with a rule lose their own certificate, and other traffic goes where it was sent', async () => {
  const rules = { '*.test': rule({ a: 'any' }), '*.wild.test': rule({ a: 'wild' }), 'model.plain.test': [] };
  const { model, client, guest, handshake, enforce } = await rigWith(policy(rules));
  const theirs = { ca: model.authority.pem.cert };
  const plain = await client('h2', 'model.plain.test', theirs);
  const ruled = await client('h2', 'model.a.wild.test');
  for (const each of [plain, ruled, await client('h2', 'model.test')]) await each.send('/');
  expect((await model.requests()).map(({ headers }) => headers.a)).toEqual([undefined, 'wild', 'any']);

  expect(await guest.curl(`-k https://${PUBLIC}/self`)).toBe(PUBLIC);
  expect(await guest.curl(`-k --resolve model.plain.test:443:${PUBLIC} https://model.plain.test/self`)).toBe(PUBLIC);
  expect(await guest.curl(`http://${PUBLIC}`)).toBe(HOST);
  for (const closed of [PRIVATE, HOST]) expect(await guest.curl(`-k https://${closed}`)).toMatch(/^status (35|7)$/);

  // The kernel gives one of these another port on the way to the relay.
  const from = (host) => ({ to: { host, localAddress: '169.254.0.21', localPort: 4000 }, rejectUnauthorized: false });
  const twins = [await handshake('', from(PUBLIC)), await handshake('', from(MODEL))];
  expect(twins.map((twin) => twin.getPeerCertificate().subject.CN)).toEqual(['test', 'model']);

  // A change holds for the next request, and cuts the connections whose TLS would now end elsewhere.
  await enforce(policy({ '*.wild.test': rule({ a: 'changed' }), 'model.plain.test': rule({ a: 'new' }) }));
  await ruled.send('/');
  expect((await model.requests()).at(-1).headers.a).toBe('changed');
  await expect.poll(() => plain.session.destroyed).toBe(true);
  await enforce({});
  await expect.poll(() => ruled.session.destroyed).toBe(true);
  const direct = await client('h2', 'model.a.wild.test', theirs);
  await enforce(policy());
  expect((await direct.send('/')).status).toBe(200);
});

test('a randomized placeholder is filled only for a guest that sends it, and its name does not stand for it', async () => {
  const { model, secrets, client, enforce } = await egressRig();
  const { placeholder } = await secrets.create(TEAM, 'key', { value: KEY, randomizedPlaceholder: true });
  await enforce(policy({ 'model.test': rule({ 'X-Key': ` é ${placeholder}\t` }), 'model.plain.test': WITH_KEY }));
  const sent = Buffer.from(`é ${placeholder}`).toString('latin1');
  for (const protocol of ['http/1.1', 'h2']) {
    await model.call('forget');
    for (const headers of [{ 'x-key': sent, 'x-other': placeholder }, { 'x-key': placeholder }, {}]) {
      await (await client(protocol, 'model.test')).send('/', { headers });
    }
    const seen = (await model.requests()).map(({ headers }) => headers);
    expect(seen.map((headers) => headers['x-key'])).toEqual([sent.replace(placeholder, KEY), undefined, undefined]);
    expect(seen[0]['x-other']).toBe(placeholder);
  }
  expect((await (await client('h2', 'model.plain.test')).send('/')).status).toBe(502);
});

test('a rule opens nothing', async () => {
  const rules = { '*.test': WITH_KEY };
  const { model, client, enforce, host } = await rigWith(policy(rules, { denyOut: [EVERYTHING] }));
  const outcome = (name, how) =>
    client('http/1.1', name, how).then(
      async ({ send }) => (await send('/')).status,
      () => 'cut',
    );
  expect(await outcome('model.test')).toBe('cut');

  await enforce(policy(rules, { denyOut: [MODEL] }));
  expect(await outcome('model.test', { to: { host: PUBLIC } })).toBe(502);

  await enforce(policy(rules, { denyOut: [EVERYTHING], allowOut: ['model.a.wild.test'] }));
  expect(await outcome('model.test')).toBe('cut');
  expect(await model.requests()).toEqual([]);
  expect(await outcome('model.a.wild.test')).toBe(200);
  const open = await client('h2', 'model.a.wild.test');

  // With no DNS for the guest, there is none on its behalf.
  await enforce(policy(rules, { denyOut: [EVERYTHING], allowOut: [MODEL] }));
  const { queries } = await host.call('outside');
  expect([await outcome('model.test'), await outcome('data.test')]).toEqual([200, 502]);
  expect((await host.call('outside')).queries).toBe(queries);

  expect((await open.send('/')).status).toBe(200);
  await enforce(policy(rules, { denyOut: [EVERYTHING] }));
  await expect.poll(() => open.session.destroyed).toBe(true);
});

test("curl and Python's strictest checks accept the host's certificates", async () => {
  const { guest, authority, storeFolder, model } = await rigWith(policy());
  const ca = join(storeFolder, 'ca.pem');
  writeFileSync(ca, authority.certificate);
  expect(await guest.curl(`--cacert ${ca} --resolve model.test:443:${MODEL} https://model.test`)).toBe('a completion');
  const script = `
import socket, ssl, sys
context = ssl.create_default_context(cafile=sys.argv[1])
context.verify_flags |= ssl.VERIFY_X509_STRICT
print(context.wrap_socket(socket.create_connection(('${MODEL}', 443)), server_hostname='model.test').version())`;
  expect(await guest.run(['python3', '-', ca], script)).toBe('TLSv1.3');
  expect(await model.requests()).toMatchObject([{ httpVersion: '2.0', headers: { authorization: `Bearer ${KEY}` } }]);
});
