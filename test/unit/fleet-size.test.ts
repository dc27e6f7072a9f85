// What placement and the search for orphans cost in a large fleet. Its hosts are stand-ins that count their calls.
import { pino } from 'pino';
import { expect, onTestFinished, test } from 'vitest';
import { Database } from '../../db/database.ts';
import { SandboxIndex } from '../../db/sandboxes.ts';
import { randomId } from '../../domain/ids.ts';
import { Fleet } from '../../fleet/index.ts';
import { searchForOrphans } from '../../fleet/orphans.ts';
import { Placement } from '../../fleet/placement.ts';
import { OrphanReclaimer } from '../../worker/orphans.ts';
import { folderWith } from '../support/setup.ts';
import { times } from '../support/size.ts';

const resources = { cpuCount: 1, memoryMiB: 256, diskMiB: 1024 };
const load = {
  ...{ sandboxCount: 0, maxSandboxes: 9, starting: 0, cpuCount: 1, allocatedCpuCount: 0, idleCpu: 1 },
  ...{ memoryMiB: 4096, allocatedMemoryMiB: 0, freeMemory: 1, spareDiskMiB: 1024 },
};
const ROOM = { verdict: 'room', load, cached: 1 };
const FULL = { verdict: 'full', reason: 'it is full' };

function fleetOf(count, answer) {
  const fleet = new Fleet({ list: async () => times(count, (at) => ({ name: `host-${at}` })) });
  const calls = [];
  fleet.channel.call = async ({ name }, _method, request) => {
    calls.push({ name, request });
    return answer(name, request);
  };
  return { fleet, calls, placement: new Placement(fleet) };
}

test.for([5, 500])('a start among %i hosts with room asks four', async (count) => {
  const { calls, placement } = fleetOf(count, () => ROOM);
  expect(await placement.choose({ resources })).toHaveProperty('host');
  expect(calls).toHaveLength(4);
});

test('in a fleet that is nearly full, each try asks 16 other hosts, and so the last room is found and kept in view', async () => {
  const { calls, placement } = fleetOf(160, (name) => (name === 'host-7' ? ROOM : FULL));
  const tries = [];
  while (tries.length < 12)
    tries.push({ placed: await placement.choose({ resources }), asked: calls.splice(0).length });
  expect(Math.max(...tries.map(({ asked }) => asked))).toBeLessThanOrEqual(16);
  expect(tries.slice(0, 10).map(({ placed }) => placed.host)).toContain('host-7');
});

test('the one host that is large enough is found, also while another such host is full', async () => {
  const tooLarge = { verdict: 'too-large', reason: 'it is small' };
  const { placement } = fleetOf(500, (name) => ({ 'host-7': ROOM, 'host-8': FULL })[name] ?? tooLarge);
  expect(await placement.choose({ resources, prefer: 'host-8' })).toEqual({ host: 'host-7' });
});

test('a wake in a full fleet claims room on the same host at each try', async () => {
  const { calls, placement } = fleetOf(500, (name) =>
    name.endsWith('0') ? FULL : { verdict: 'unfit', reason: 'it is' },
  );
  const sandbox = { id: randomId(), waking: true };
  for (let round = 0; round < 60; round++) await placement.choose({ resources, sandbox });
  const claims = calls.filter(({ request }) => request.sandbox).map(({ name }) => name);
  expect(claims.length).toBeGreaterThan(1);
  expect(new Set(claims).size).toBe(1);
});

test('one API server tells each host what runs there, and the host asks Temporal only about the rest', async () => {
  const database = await Database.open({ home: await folderWith() });
  onTestFinished(() => database.close());
  const index = new SandboxIndex(database);
  const now = new Date().toISOString();
  async function indexed(state, host = 'host-0') {
    const id = randomId();
    const facts = { id, templateId: id, startedAt: now, resources, metadata: {}, onTimeout: 'kill' };
    await index.put({ facts, status: { revision: 1, state, endAt: now, host, snapshot: { id, host } } });
    return id;
  }
  const running = await Promise.all(times(20, () => indexed('running')));
  const [terminated, starting] = [await indexed('ended'), randomId()];
  await indexed('running', 'host-1');

  const [asked, ended] = [[], []];
  const describe = async (id) => (asked.push(id), { status: { name: id === terminated ? 'TERMINATED' : 'RUNNING' } });
  const logger = pino({ level: 'silent' });
  const reclaimer = new OrphanReclaimer({
    client: { withDeadline: (_, call) => call(), workflow: { getHandle: (id) => ({ describe: () => describe(id) }) } },
    supervisor: {
      entries: () => [...running, terminated, starting].map((id) => ({ id, owner: id, machine: {} })),
      find: () => undefined,
      end: async (id) => ended.push(id),
    },
    logger,
  });
  const { fleet, calls } = fleetOf(2, (name, { ids }) => (name === 'host-0' ? reclaimer.compare(ids) : null));
  await Promise.all(times(3, () => searchForOrphans({ database, index, fleet })));
  expect(calls.map(({ request }) => request.ids.length).sort()).toEqual([1, 20]);
  expect([asked, ended]).toEqual([[terminated, starting], [terminated]]);
});
