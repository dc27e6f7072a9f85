// The agent's side of its protocol, and the host's side of E2B's, under seeded nonsense.
import { once } from 'node:events';
import { connect } from 'node:net';
import * as fc from 'fast-check';
import { expect, test } from 'vitest';
import { AGENT_PORT } from '../../../domain/guest.ts';
import { encodeHeader, FrameParser, GREETING, Kind } from '../../../host/agent/frames.ts';
import { hostileNumber, hostileText, SEED, spoiled } from '../../support/hostile.ts';
import { sized } from '../../support/size.ts';

const RUNS = { seed: SEED, numRuns: sized(300, 5000) };
const LAST_CALL = 1000;

const shape = (fields) =>
  fc.record(Object.fromEntries(Object.entries(fields).map(([name, value]) => [name, spoiled(value, 12)])));
// Whatever is valid stays in one folder, and reaches no process that was there before.
const path = hostileText.map((text) => `/tmp/fuzz/${text.replaceAll('..', '')}`);
const at = fc.record({ path, user: spoiled(fc.constant('user')) });
const process = fc.record({ tag: hostileText });
const size = shape({ cols: hostileNumber, rows: hostileNumber });

const OPERATIONS = {
  metrics: shape({}),
  lookUpUser: shape({ user: hostileText }),
  connectPort: shape({ port: hostileNumber }),
  start: fc.record({
    programs: fc.constant(['/bin/true']),
    args: spoiled(fc.array(hostileText, { maxLength: 2 })),
    env: spoiled(fc.dictionary(hostileText, hostileText, { maxKeys: 2 })),
    user: spoiled(fc.constant('user')),
    terminal: fc.option(size),
    stdin: fc.boolean(),
    timeoutMs: hostileNumber,
    lingerMs: hostileNumber,
  }),
  attach: shape({ process }),
  input: shape({ process }),
  resize: shape({ process, size }),
  signal: shape({ process, signal: hostileNumber, scope: hostileText }),
  stat: at,
  makeDirectory: at,
  remove: at,
  list: shape({ at, depth: hostileNumber }),
  move: fc.record({ at, to: path }),
  read: shape({ at, offset: hostileNumber, length: hostileNumber }),
  write: shape({ at, mode: hostileNumber, attributes: fc.dictionary(hostileText, hostileText, { maxKeys: 2 }) }),
  pack: shape({ at, name: hostileText, follow: fc.boolean() }),
  unpack: shape({ at }),
  pollWatcher: shape({ id: hostileNumber }),
};

const frame = (kind, call, payload) => Buffer.concat([encodeHeader(kind, call, payload.length), payload]);
const request = fc.oneof(...Object.entries(OPERATIONS).map(([name, options]) => fc.record({ [name]: options })));
const call = fc.integer({ min: 1, max: 3 });
const anyFrame = fc.oneof(
  {
    weight: 6,
    arbitrary: fc.tuple(call, request).map(([id, json]) => frame(Kind.open, id, Buffer.from(JSON.stringify(json)))),
  },
  { weight: 3, arbitrary: fc.tuple(fc.nat(9), call, fc.uint8Array({ maxLength: 5 })).map((parts) => frame(...parts)) },
  { weight: 1, arbitrary: fc.uint8Array({ minLength: 10 }).map((bytes) => Buffer.from(bytes).fill(255, 6, 7)) },
);

export function fuzzTests(rig) {
  /** Sends the frames and then a sound request, and says whether the agent answered that or hung up. */
  async function converse(frames) {
    const socket = connect({ host: rig.guest.slot.address, port: AGENT_PORT });
    await once(socket, 'connect');
    socket.write(Buffer.concat([GREETING, ...frames, frame(Kind.open, LAST_CALL, Buffer.from('{"metrics":{}}'))]));
    const parser = new FrameParser();
    try {
      for await (const chunk of socket) {
        if ([...parser.parse(chunk)].some((answer) => answer.call === LAST_CALL)) return 'answered';
      }
    } catch (error) {
      if (error.code !== 'ECONNRESET') throw error;
    }
    return 'hung up';
  }

  test('the agent answers nonsense or hangs up, and never crashes', { tags: ['full'] }, async () => {
    // An agent that had started again would not know it.
    const witness = await rig.sdk.commands.run('sleep 9999', { background: true, timeoutMs: 0 });
    const outcomes = [];
    for (const frames of await fc.sample(fc.array(anyFrame, { maxLength: 4 }), RUNS))
      outcomes.push(await converse(frames));
    expect(new Set(outcomes)).toEqual(new Set(['answered', 'hung up']));
    expect(await witness.kill()).toBe(true);
  });

  test("no message to E2B's file services is a fault of the host", { tags: ['again'] }, async () => {
    const methods = fc.constantFrom('Stat', 'MakeDir', 'Move', 'ListDir', 'GetWatcherEvents', 'RemoveWatcher');
    const message = fc.record({
      path,
      source: path,
      destination: path,
      depth: spoiled(hostileNumber),
      watcherId: spoiled(hostileText),
    });
    const body = fc.oneof({ weight: 5, arbitrary: message.map(JSON.stringify) }, fc.json(), fc.uint8Array());
    for (const [method, content] of await fc.sample(fc.tuple(methods, body), RUNS)) {
      const headers = { 'Content-Type': 'application/json' };
      const answer = await rig.fetch(`/filesystem.Filesystem/${method}`, { method: 'POST', body: content, headers });
      const text = await answer.text();
      expect(answer.status, `${method} ${content}: ${text}`).toBeLessThan(500);
    }
  });
}
