import { once } from 'node:events';
import { PassThrough } from 'node:stream';
import { text } from 'node:stream/consumers';
import { expect, onTestFinished, test, vi } from 'vitest';
import { AenvError, ERROR_KINDS } from '../../domain/errors.ts';
import { ClusterSecret } from '../../domain/secrets.ts';
import { Channel } from '../../fleet/channel/index.ts';
import { channelKey, createHostServer } from '../../fleet/channel/tls.ts';
import { HOST_RPC, MAX_REQUEST_BYTES } from '../../fleet/rpc.ts';
import { rpcServer } from '../../worker/rpc.ts';
import { rpcHandlers } from '../../worker/rpc-handlers.ts';

const secret = new ClusterSecret('the cluster secret');
const id = 'a'.repeat(20);
const RESERVE = { id, snapshotId: `${id}-1`, resources: { cpuCount: 1, memoryMiB: 256 } };
const UNREACHABLE = { kind: 'unavailable', message: 'Host one cannot be reached; try again shortly.' };

/** Both real ends, over a real connection. */
async function connected(handlers) {
  const warnings = [];
  const sockets = [];
  const server = createHostServer({}, channelKey(secret, 'one'), {})
    .on('request', rpcServer(handlers, { debug() {}, warn: ({ err }) => warnings.push(err.message) }))
    .on('secureConnection', (socket) => sockets.push(socket));
  await once(server.listen(0, '127.0.0.1'), 'listening');
  const channel = new Channel(secret);
  onTestFinished(() => {
    channel.close();
    server.close().closeAllConnections();
  });
  const host = { name: 'one', url: `https://127.0.0.1:${server.address().port}` };
  const call = (method, request, options) => channel.call(host, method, request, { timeoutMs: 60_000, ...options });
  return { call, warnings, sockets, channel, host };
}

const handlersOn = (supervisor) => rpcHandlers({ host: { supervisor } });

test('a call reaches its handler parsed, and its response comes back parsed, all on one connection', async () => {
  const findSandbox = vi.fn((request) => (request.id === id ? { id, accessToken: 'private' } : null));
  const { call, sockets } = await connected({ findSandbox });
  expect(await call('findSandbox', { id, more: 1 })).toEqual({ id });
  expect(await call('findSandbox', { id: '../report?é\n' })).toBeNull();
  expect(findSandbox.mock.calls.map(([request]) => request)).toEqual([{ id }, { id: '../report?é\n' }]);
  expect(sockets).toHaveLength(1);
});

test('a request that breaks the contract reaches no handler', async () => {
  const [offer, findSandbox] = [vi.fn(), vi.fn()];
  const { call, warnings } = await connected({ offer, findSandbox });
  await expect(call('offer', { resources: { cpuCount: 'two' } })).rejects.toMatchObject({
    kind: 'invalid',
    message: expect.stringContaining('resources.cpuCount'),
  });
  await expect(call('findSandbox', { id: 'x'.repeat(MAX_REQUEST_BYTES) })).rejects.toMatchObject(UNREACHABLE);
  expect(warnings.at(-1)).toContain('too large');
  expect([...offer.mock.calls, ...findSandbox.mock.calls]).toEqual([]);
});

test('a response that breaks the contract reaches no caller', async () => {
  const { call } = await connected({ discard: () => 'all' });
  await expect(call('discard', { layers: [], snapshots: [] })).rejects.toMatchObject(UNREACHABLE);
});

test('a host says so if it lacks a method', async () => {
  const { call } = await connected({});
  // The client finds this name on the contract's prototype, and the server must not.
  expect(HOST_RPC.toString).toBeDefined();
  await expect(call('toString', {})).rejects.toMatchObject({ kind: 'unsupported' });
});

test.each(ERROR_KINDS)('an AenvError of kind %s keeps its kind and its message', async (kind) => {
  const { call } = await connected({ health: () => Promise.reject(new AenvError(kind, 'For the user.')) });
  const error = await call('health', {}).catch((error) => error);
  expect(error).toBeInstanceOf(AenvError);
  expect(error).toMatchObject({ kind, message: 'For the user.' });
});

test("any other error is logged, and stays out of the caller's message", async () => {
  const { call, warnings } = await connected({ health: () => Promise.reject(new Error('/private/path')) });
  await expect(call('health', {})).rejects.toMatchObject(UNREACHABLE);
  expect(warnings).toEqual(['/private/path']);
});

test('a call that gets no response ends at its timeout', async () => {
  const { call } = await connected({ health: () => new Promise(() => undefined) });
  await expect(call('health', {}, { timeoutMs: 20 })).rejects.toMatchObject(UNREACHABLE);
});

test('a handler learns that its caller has hung up', async () => {
  const waiting = Promise.withResolvers();
  const outcomeOf = (_request, signal) => new Promise(() => waiting.resolve(signal));
  const { call } = await connected(handlersOn({ outcomeOf }));
  const caller = new AbortController();
  const pending = call('outcome', { id }, { signal: caller.signal });
  const signal = await waiting.promise;
  expect(signal.aborted).toBe(false);
  caller.abort();
  await expect(pending).rejects.toMatchObject(UNREACHABLE);
  await expect.poll(() => signal.aborted).toBe(true);
});

test.each(['the caller hangs up', 'the machine has started', 'the start has failed'])(
  'reserve responds at once, and keeps the room until %s',
  async (end) => {
    const started = Promise.withResolvers();
    const reserve = vi.fn(() => started.promise);
    const { call, sockets } = await connected(handlersOn({ reserve, find: () => undefined }));
    const caller = new AbortController();
    expect(await call('reserve', RESERVE, { signal: caller.signal })).toEqual({});
    const [request, reserved] = reserve.mock.calls[0];
    expect(request).toEqual(RESERVE);
    await call('findSandbox', { id });
    expect(reserved.aborted).toBe(false);

    if (end === 'the caller hangs up') caller.abort();
    else if (end === 'the machine has started') started.resolve();
    else started.reject(new Error('no machine'));
    await expect.poll(() => reserved.aborted).toBe(true);
    await expect.poll(() => sockets[0].destroyed).toBe(end === 'the caller hangs up');
  },
);

test('reserve passes on a refusal', async () => {
  const reserve = () => {
    throw new AenvError('exhausted', 'The host is full.');
  };
  const { call } = await connected(handlersOn({ reserve }));
  expect(await call('reserve', RESERVE)).toEqual({ refusal: 'The host is full.' });
});

const FILE = { id: '00000000-0000-4000-8000-000000000000', path: '/é\n' };
const NEVER = new AbortController().signal;

test('a download breaks off if its content fails, and its content is ended if its caller hangs up', async () => {
  let source;
  const { channel, host } = await connected({ readInVolume: (_request, call) => call.send(8, source) });
  function download() {
    (source = new PassThrough()).write('half');
    return channel.download(host, 'readInVolume', FILE, NEVER);
  }
  const { size, content } = await download();
  expect(size).toBe(8);
  source.destroy(new Error('unreadable'));
  await expect(text(content)).rejects.toThrow();
  (await download()).content.destroy();
  await expect.poll(() => source.destroyed).toBe(true);
});

test('an upload reaches its handler before its first byte, and ends in an error there if its caller hangs up', async () => {
  const reached = Promise.withResolvers();
  const { channel, host } = await connected({
    writeInVolume(request, call) {
      const reading = text(call.receive());
      reached.resolve({ request, reading });
      return reading;
    },
  });
  const [content, left] = [new PassThrough(), new AbortController()];
  const uploading = channel.upload(host, 'writeInVolume', FILE, content, left.signal);
  const { request, reading } = await reached.promise;
  expect(request).toEqual(FILE);
  content.write('half');
  left.abort();
  await Promise.all([expect(uploading).rejects.toThrow(), expect(reading).rejects.toThrow('broke off')]);
});
