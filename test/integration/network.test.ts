import { createSocket } from 'node:dgram';
import { once } from 'node:events';
import { mkdtempSync, rmSync } from 'node:fs';
import { createServer } from 'node:http';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { execa } from 'execa';
import { pino } from 'pino';
import { afterAll, beforeAll, expect, onTestFinished, test } from 'vitest';
import { parseRange } from '../../src/domain/address-range.ts';
import { HostNetwork } from '../../src/host/network/index.ts';
import { MachineRig } from '../support/machines.ts';

// The "outside" is a namespace of this test, with one address of each kind on it.
const PUBLIC = '203.0.113.2';
const PRIVATE = '192.168.77.2';
const ALLOWED = '192.168.78.2';

const SERVE_PEER_ADDRESS = `require('http').createServer((req, res) => res.end(req.socket.remoteAddress))
  .listen(80, '0.0.0.0', () => console.log('ready'))`;

const batch = (commands, prefix = []) => {
  const [file, ...args] = [...prefix, 'ip', '-batch', '-'];
  return execa(file, args, { input: commands.join('\n') });
};

let rig;
let guest;
let outside;
let resolver;

beforeAll(async () => {
  // Answers every A query with the public address, and any other with nothing.
  resolver = createSocket('udp4').on('message', (query, peer) => {
    const question = query.subarray(12, query.indexOf(0, 12) + 5);
    const isA = question.readUInt16BE(question.length - 4) === 1;
    const header = [query[0], query[1], 0x81, 0x80, 0, 1, 0, Number(isA), 0, 0, 0, 0];
    const record = isA ? [0xc0, 12, 0, 1, 0, 1, 0, 0, 0, 9, 0, 4, ...PUBLIC.split('.').map(Number)] : [];
    resolver.send(Buffer.from([...header, ...question, ...record]), peer.port, peer.address);
  });
  await once(resolver.bind(0, '127.0.0.1'), 'listening');

  const resolvers = [`127.0.0.1:${resolver.address().port}`];
  rig = await MachineRig.start({ resolvers, allowedRanges: [parseRange(ALLOWED)] });
  guest = await rig.boot();

  outside = execa('unshare', ['--net', process.execPath, '-e', SERVE_PEER_ADDRESS], { reject: false });
  await once(outside.stdout, 'data');
  const links = (device, last) => [
    `link set ${device} up`,
    ...[PUBLIC, PRIVATE, ALLOWED].map((address) => `address add ${address.slice(0, -1)}${last}/24 dev ${device}`),
  ];
  await batch([`link add outside type veth peer inside netns ${outside.pid}`, ...links('outside', 1)]);
  await batch(links('inside', 2), ['nsenter', `--net=/proc/${outside.pid}/ns/net`]);
});

afterAll(async () => {
  await rig?.stop();
  resolver?.close();
  if (!outside) return;
  await batch(['link delete outside']);
  outside.kill();
  await outside;
});

const curl = (target) => guest.sh(`curl -s -m 30 ${target} || echo "status $?"`);

test("a guest reaches the outside by name, through the host's resolver and from the host's address", async () => {
  expect(await curl('service.test')).toBe('203.0.113.1');
});

test('a private range is closed unless the operator allows it', async () => {
  expect([await curl(PRIVATE), await curl(ALLOWED)]).toEqual(['status 7', '192.168.78.1']);
});

test("a guest reaches the host's services at none of its addresses", async () => {
  const service = createServer((_req, res) => res.end('host')).listen(0, '0.0.0.0');
  onTestFinished(() => service.close());
  await once(service, 'listening');
  for (const address of ['203.0.113.1', '192.168.78.1']) {
    expect(await curl(`${address}:${service.address().port}`)).toBe('status 7');
  }
});

test('the rules close the link-local range', async () => {
  expect((await execa('nft', ['list', 'ruleset'])).stdout).toMatch(
    /ip daddr \{[^}]*169\.254\.0\.0\/16[^}]*\} goto refuse/,
  );
});

test('a range that overlaps a route is refused', async () => {
  const directory = mkdtempSync(join(tmpdir(), 'aenv-network-'));
  onTestFinished(() => rmSync(directory, { recursive: true }));
  const start = HostNetwork.start({
    directory,
    range: parseRange('192.168.0.0/16'),
    logger: pino({ level: 'silent' }),
  });
  await expect(start).rejects.toThrow('AENV_NETWORK_RANGE 192.168.0.0/16 overlaps the route to 192.168.77.0/24');
});
