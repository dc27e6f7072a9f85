// One run: clients and faults side by side, and then the search for leftovers.
import { setTimeout as sleep } from 'node:timers/promises';
import { Checker } from './checker.ts';
import { Crashes } from './crashes.ts';
import { buildDriveTemplate, useDrives } from './drives.ts';
import { FAULTS } from './faults.ts';
import { checkLeftovers, storedKeys } from './leftovers.ts';
import { Model, Violation } from './model.ts';
import { OPERATIONS, perform } from './operations.ts';
import { Random } from './random.ts';
import { sweep, SWEEP_SETTINGS } from './sweep.ts';
import { startVolume } from './volume.ts';

const CLIENTS = 5;
const WARM_UP = 20;
const CALM_MS = 1000;

/** Deals each name in proportion to its weight, so that a short run has its share of the rare ones. */
function* deal(random, table) {
  for (;;) yield* random.deck(table);
}

/** Resolves once both counts are reached and nothing is left over. Rejects with the first violation. */
export async function run(rig, { seed, operations, faults, only, often = [] }) {
  const model = new Model();
  const isSweep = only?.join() === 'crash';
  await rig.start(isSweep ? SWEEP_SETTINGS : {});
  const requested = new Set();
  const crashes = new Crashes(rig.folder);
  const clientOf = (name) => {
    const random = new Random(`${seed} ${name}`);
    const checker = new Checker(rig, model, random);
    return { rig, model, crashes, random, checker, request: (operation) => requested.add(operation) };
  };
  const last = clientOf('the end');
  await last.checker.until('A durable base', async () =>
    (await storedKeys(rig)).some((key) => /snapshots.*json/.test(key)),
  );
  const atStart = await storedKeys(rig);
  await rig.addTeam();
  await startVolume(last);
  await buildDriveTemplate(rig);

  let isInjecting = true;
  const hasEnough = () => rig.total('operations') >= operations;
  const mix = { ...OPERATIONS, ...Object.fromEntries(often.map((name) => [name, { weight: 30 }])) };
  const turns = deal(new Random(`${seed} operations`), mix);

  async function operate(client) {
    while (isInjecting || !hasEnough()) {
      rig.stopped.signal.throwIfAborted();
      const [wished] = requested;
      requested.delete(wished);
      if (!(await perform(client, wished ?? turns.next().value))) await sleep(5);
      // The faults that are still to come need the cores more.
      else if (hasEnough() && !isSweep) await sleep(CALM_MS);
    }
  }

  async function inject(client) {
    crashes.startCounting();
    const table = only ? Object.fromEntries(only.map((name) => [name, { weight: 1 }])) : FAULTS;
    const deck = deal(new Random(`${seed} faults`), table);
    while (rig.total('faults') < faults) {
      // Faults hold the clients up, so they are spread over the operations, and not over the time.
      const due = Math.max(WARM_UP, (operations * (rig.total('faults') + 1)) / faults);
      await client.checker.until('Progress', () => rig.total('operations') >= due);
      await sleep(client.random.between(0, CALM_MS), undefined, { signal: rig.stopped.signal });
      const [name, host] = [deck.next().value, client.random.pick(rig.hosts)];
      rig.note(`FAULT ${name} (${host.name})`);
      if ((await FAULTS[name].run(client, host)) === false) continue;
      rig.note(`MENDED ${name}`);
      rig.count('faults', name);
      rig.mendedAt = Date.now();
      const dead = [...rig.hosts, ...rig.fleet.apiServers].find(({ running }) => !running);
      if (dead) throw new Violation(`A server ended by itself:\n${dead.log.slice(-2000)}`);
      console.log(`${rig.total('operations')} operations, ${rig.total('faults')} faults; the last was ${name}`);
    }
  }

  const injected = (isSweep ? sweep : inject)(clientOf('faults')).then(() => (isInjecting = false));
  const rest = () => sleep(CALM_MS, undefined, { signal: rig.stopped.signal });
  const onDrives = useDrives(clientOf('drives'), { goesOn: () => isInjecting || !hasEnough(), rest });
  await Promise.all([injected, onDrives, ...Array.from({ length: CLIENTS }, (_, at) => operate(clientOf(at)))]);
  await checkLeftovers(last, atStart);
  return { crashPoints: { seen: crashes.seen, fired: [...crashes.fired].sort() } };
}
