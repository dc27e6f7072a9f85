import { once } from 'node:events';
import { connect } from 'node:net';
import { text } from 'node:stream/consumers';
import { gzipSync } from 'node:zlib';
import { Sandbox } from 'e2b';
import { expect, onTestFinished, test } from 'vitest';
import { times } from '../../support/size.ts';

export const MAX_CONNECTIONS = 300;
const MIB = 1 << 20;
const pairs = (count, length) => Object.fromEntries(Array.from({ length: count }, (_, at) => [at, 'x'.repeat(length)]));

export function limitTests(world) {
  const create = (fields) => ['POST', '/v2/sandboxes', { templateID: 'base', ...fields }];
  const nested = `{"templateID":"base","iam":${'['.repeat(400_000)}1${']'.repeat(400_000)}}`;
  const build = (fields) => ['POST', '/v3/templates', { name: 'large', ...fields }];

  test.for([
    ['a body', 413, /1048576 bytes/, ...create({ padding: 'x'.repeat(MIB) })],
    ["a body's depth", 400, /32 deep/, 'POST', '/v2/sandboxes', nested],
    ['a header', 431, /64 KiB/, 'GET', '/v2/sandboxes', undefined, { padding: 'x'.repeat(65_536) }],
    ['a URL', 431, /64 KiB/, 'GET', `/v2/sandboxes?template=${'x'.repeat(65_536)}`],
    ['an idempotency key', 400, /255/, ...create({}), { 'idempotency-key': 'x'.repeat(256) }],
    ["a template's id", 400, /templateID.*512/, ...create({ templateID: 'x'.repeat(513) })],
    ["a template's name", 400, /name/, ...build({ name: 'x'.repeat(129) })],
    ['tags', 400, /tags.*100/, ...build({ tags: Object.keys(pairs(101, 0)) })],
    ['a disk', 400, /diskSizeMB.*1048576/, ...build({ diskSizeMB: MIB + 1 })],
    ['metadata keys', 400, /128 keys/, ...create({ metadata: pairs(129, 1) })],
    ['metadata bytes', 400, /32768 bytes/, ...create({ metadata: pairs(1, 32_768) })],
    ['variables', 400, /262144 bytes/, ...create({ envVars: pairs(4, 65_536) })],
    ['a policy', 400, /16384 bytes/, ...create({ network: { denyOut: Array(2000).fill('192.0.2.0/24') } })],
    ['a TTL', 400, /timeout.*31536000/, ...create({ timeout: 31_536_001 })],
    ["a volume's name", 400, /name.*128/, 'POST', '/volumes', { name: 'x'.repeat(129) }],
    ["a volume's size", 400, /sizeMB.*16777216/, 'POST', '/volumes', { name: 'large', sizeMB: 2 ** 24 + 1 }],
    ['forks', 400, /count.*100/, 'POST', `/sandboxes/${'a'.repeat(20)}/fork`, { count: 101 }],
  ])('past the limit on %s, the refusal states it', async ([, code, message, ...call]) => {
    const { status, body } = await world.server.api(...call);
    expect([status, body]).toEqual([code, { code, message: expect.stringMatching(message) }]);
  });

  test('past the limit on steps, the refusal states it', async () => {
    const { templateID, buildID } = (await world.server.api(...build({}))).body;
    const plan = { fromTemplate: 'base', steps: Array(1001).fill({ type: 'RUN', args: ['true'] }) };
    const { body } = await world.server.api('POST', `/v2/templates/${templateID}/builds/${buildID}`, plan);
    expect(body).toEqual({ code: 400, message: expect.stringContaining('1000 steps') });
    expect((await world.server.api('DELETE', `/templates/${templateID}`)).status).toBe(204);
  });

  test('a body that expands to a gigabyte is refused unread', async () => {
    const body = Buffer.concat(Array(64).fill(gzipSync(Buffer.alloc(16 * MIB, ' '))));
    const headers = { 'x-api-key': world.server.env.E2B_API_KEY, 'content-encoding': 'gzip' };
    const answer = await fetch(`${world.server.url}/v2/sandboxes`, { method: 'POST', body, headers });
    expect(answer.status).toBe(413);
  });

  test('one connection too many gets a 503, and those that are open go on', async () => {
    const open = async () => {
      const socket = connect(world.server.settings.AENV_PORT, '127.0.0.1');
      onTestFinished(() => void socket.destroy());
      await once(socket, 'connect');
      return socket;
    };
    const ask = (socket) => {
      socket.write('GET /health HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n');
      return text(socket);
    };
    const first = await open();
    await Promise.all(times(MAX_CONNECTIONS, open));
    expect(await ask(await open())).toMatch(/^HTTP\/1.1 503.*AENV_MAX_CONNECTIONS/s);
    expect(await ask(first)).toMatch(/^HTTP\/1.1 204/);
    await expect.poll(async () => ask(await open())).toMatch(/^HTTP\/1.1 204/);
  });
}

/** It needs a real guest. */
export function everyLimitTest() {
  test('a sandbox at every limit at once runs, pauses, forks, and is found by all of its metadata', async () => {
    const [metadata, envs] = [pairs(128, 240), pairs(4, 65_000)];
    const denyOut = Array.from({ length: 1000 }, (_, at) => `10.9.${at >> 8}.${at & 255}`);
    const sandbox = await Sandbox.create({ metadata, envs, network: { denyOut } });
    const [fork] = await sandbox.fork();
    await sandbox.pause();
    expect((await fork.commands.run('cat /proc/$$/environ | wc -c')).stdout).toMatch(/^26\d{4}$/m);
    const listed = await Sandbox.list({ query: { metadata } }).nextItems();
    expect(listed.map(({ sandboxId }) => sandboxId)).toEqual([fork.sandboxId, sandbox.sandboxId]);
    await Promise.all([sandbox.kill(), fork.kill()]);
  });
}
