import { once } from 'node:events';
import { createServer } from 'node:http';
import { Readable } from 'node:stream';
import { expect, onTestFinished, test } from 'vitest';
import { answerInterrupted, followStream } from '../../api/proxy/interruptions.ts';
import { rpcClient } from '../support/e2b-services.ts';

test('a call that had no answer yet is told that its step was interrupted, be it a stream or not', async () => {
  const server = createServer((req, res) => answerInterrupted(req.resume(), req.url, res)).listen(0, '127.0.0.1');
  onTestFinished(() => server.close().closeAllConnections());
  await once(server, 'listening');
  const client = (service) => rpcClient(service, `http://127.0.0.1:${server.address().port}`, '');
  const said = 'This step was interrupted';
  await expect(Array.fromAsync(client('process.Process').start({ process: { cmd: 'true' } }))).rejects.toThrow(said);
  await expect(client('filesystem.Filesystem').makeDir({ path: '/made' })).rejects.toThrow(said);
});

test('a broken stream of messages can be ended in good order only between two of them', () => {
  const answer = Object.assign(new Readable({ read() {} }), {
    headers: { 'content-type': 'application/connect+json' },
  });
  const ending = followStream(answer);
  const canEnd = [...[0, 0, 0, 0, 2, 7, 7], ...[0, 0, 0, 0, 0]].map((byte) => {
    answer.emit('data', Buffer.from([byte]));
    return ending() !== undefined;
  });
  expect(canEnd.flatMap((can, at) => (can ? at : []))).toEqual([6, 11]);
});
