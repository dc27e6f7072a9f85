// Seeded calls that race for one sandbox, through every API server, against the model.
import { setTimeout as sleep } from 'node:timers/promises';
import { Sandbox } from 'e2b';
import { expect, test } from 'vitest';
import { Random } from '../../chaos/random.ts';
import { SEED } from '../../support/hostile.ts';
import { marked } from '../../support/server.ts';
import { sized, times } from '../../support/size.ts';
import { linearize } from './model.ts';

const RACES = sized(2, 100);
const ROUNDS = 5;
/** TTLs are multiples of this, so a deadline tells which call set it. */
const TTL_STEP_SECONDS = 2000;
const CHANGES = ['pause', 'connect', 'connect', 'timeout', 'snapshot', 'fork'];

function viewIn(sandbox) {
  if (sandbox?.state !== 'running') return sandbox?.state ?? 'gone';
  const steps = Math.round((Date.parse(sandbox.endAt) - Date.now()) / 1000 / TTL_STEP_SECONDS);
  return `running for ${steps * TTL_STEP_SECONDS} s`;
}

/** Each gives its `answer`, and the id of the `snapshot` or `fork` that it made. */
const CALLS = {
  pause: async (server, id) => ({ answer: (await server.api('POST', `/sandboxes/${id}/pause`)).status }),
  kill: async (server, id) => ({ answer: (await server.api('DELETE', `/sandboxes/${id}`)).status }),
  connect: async (server, id, timeout) => ({
    answer: (await server.api('POST', `/v2/sandboxes/${id}/connect`, { timeout })).status,
  }),
  timeout: async (server, id, timeout) => ({
    answer: (await server.api('POST', `/sandboxes/${id}/timeout`, { timeout })).status,
  }),
  async snapshot(server, id) {
    const { status, body } = await server.api('POST', `/sandboxes/${id}/snapshots`);
    return { answer: status, snapshot: body.snapshotID };
  },
  async fork(server, id, timeout) {
    const { status, body } = await server.api('POST', `/sandboxes/${id}/fork`, { timeout });
    return { answer: body[0]?.error ?? status, fork: body[0]?.sandbox?.sandboxID };
  },
  async get(server, id) {
    const { status, body } = await server.api('GET', `/sandboxes/${id}`);
    return { answer: [200, 404].includes(status) ? viewIn(body) : status };
  },
  async list(server, id) {
    const { body } = await server.api('GET', '/v2/sandboxes');
    return { answer: viewIn(body.find(({ sandboxID }) => sandboxID === id)) };
  },
};

class Race {
  /** The files whose writes were acknowledged. */
  writes = [];
  state = { state: 'running', seconds: TTL_STEP_SECONDS };
  #ttls = 0;

  constructor(fleet, random, { sandbox, expectIntact }) {
    Object.assign(this, { fleet, random, sandbox, expectIntact, id: sandbox.sandboxId });
  }

  /** All choices are made here, before anything is sent, so that they follow from the seed alone. */
  plan(name) {
    const { random, fleet } = this;
    // No two are equal, since an API server gives equal calls one answer.
    const seconds = TTL_STEP_SECONDS * (100 * random.between(0, 9) + ++this.#ttls);
    return { name, seconds, server: random.between(0, fleet.apiServers.length - 1), delayMs: random.between(0, 120) };
  }

  async send(plan) {
    await sleep(plan.delayMs);
    const begunAt = performance.now();
    const result = await CALLS[plan.name](this.fleet.apiServers[plan.server], this.id, plan.seconds);
    return { ...plan, ...result, begunAt, endedAt: performance.now() };
  }

  async write(path, delayMs) {
    await sleep(delayMs);
    const acknowledged = await this.sandbox.files.write(path, path).catch(() => undefined);
    if (acknowledged) this.writes.push({ path, endedAt: performance.now() });
  }

  async expectWrites(copy, before = Infinity) {
    await this.expectIntact(copy);
    const paths = this.writes.filter(({ endedAt }) => endedAt < before).map(({ path }) => path);
    expect(await Promise.all(paths.map((path) => copy.files.read(path)))).toEqual(paths);
  }

  async round(number, names) {
    // Each call is followed by a read, which must show it.
    const plans = names.map((name) => [
      this.plan(name),
      { ...this.plan(this.random.pick(['get', 'list'])), delayMs: 0 },
    ]);
    const last = this.plan('get');
    const writing = ['/home/user', '/dev/shm'].map((folder) =>
      this.write(`${folder}/${number}`, this.random.between(0, 120)),
    );
    const pairs = await Promise.all(plans.map(async ([call, read]) => [await this.send(call), await this.send(read)]));
    await Promise.all(writing);
    const calls = [...pairs.map(([call]) => call), await this.send({ ...last, delayMs: 0 })];

    // A kill refuses other calls from its start, and shows in reads only from its answer.
    const kill = calls.find(({ name }) => name === 'kill');
    for (const call of calls) if (kill && call.answer === 404) call.endedAt = Math.max(call.endedAt, kill.endedAt);
    const story = JSON.stringify({ seed: this.random.name, from: this.state, pairs, last: calls.at(-1) }, null, 1);
    for (const [, read] of pairs) expect(linearize(this.state, [...calls, read]), story).toBeDefined();
    this.state = linearize(this.state, calls);

    expect(this.fleet.simulation.machines(this.id), story).toHaveLength(this.state.state === 'running' ? 1 : 0);
    if (this.state.state === 'running') await this.expectWrites(this.sandbox);
    for (const { snapshot, fork, begunAt } of calls.filter((call) => call.snapshot ?? call.fork)) {
      const copy = await (fork ? Sandbox.connect(fork) : Sandbox.create(snapshot));
      await this.expectWrites(copy, begunAt);
      await copy.kill();
    }
  }
}

export function callRaces(fleetOf) {
  test.for(times(RACES, (number) => `${SEED}-${number}`))(
    'racing calls answer as if they had come one at a time, and lose no write (seed %s)',
    async (seed) => {
      const [fleet, random] = [fleetOf(), new Random(seed)];
      fleet.steps.jitter(new Random(`${seed} steps`), 10);
      const race = new Race(fleet, random, await marked({ timeoutMs: TTL_STEP_SECONDS * 1000 }));
      for (let round = 1; round <= ROUNDS; round++) {
        const left = [...CHANGES];
        const names = times(4, () => left.splice(random.between(0, left.length - 1), 1)[0]);
        await race.round(round, round === ROUNDS ? [...names, 'kill'] : names);
      }
      expect(await fleet.temporal.workflow.getHandle(`sandbox/${race.id}`).result()).toEqual({ reason: 'killed' });
    },
  );

  test('the model refuses answers that no order explains', () => {
    const running = { state: 'running', seconds: 10 };
    const call = (name, answer, begunAt, endedAt) => ({ name, answer, begunAt, endedAt, seconds: 20 });
    expect(linearize(running, [call('pause', 204, 0, 3), call('connect', 200, 1, 2)])).toEqual({ state: 'paused' });
    expect(linearize(running, [call('pause', 204, 0, 1), call('connect', 200, 2, 3)])).toBeUndefined();
    expect(linearize(running, [call('kill', 204, 0, 1), call('list', 'running for 10 s', 2, 3)])).toBeUndefined();
  });
}
