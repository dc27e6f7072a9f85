import { readFileSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { Command, InvalidArgumentError, Option } from 'commander';
import { Catalog } from '../src/store/catalog.ts';
import { DirectoryStore } from '../src/store/directory-store.ts';
import { TestServer } from '../test/support/server.ts';
import { BareVmm } from './bare.ts';
import { ROWS } from './rows.ts';

const QUIET_WINDOW_MS = 150;
const QUIET_PATIENCE_MS = 3_000;

function wholeNumber(text) {
  if (!/^[1-9]\d*$/.test(text)) throw new InvalidArgumentError('It must be a whole number.');
  return Number(text);
}

const options = new Command('npm run bench --')
  .addOption(new Option('--only <name>', 'run one row').choices(ROWS.map(({ name }) => name)))
  .option('--rounds <count>', 'samples of each side of a row', wholeNumber, 20)
  .option('--json [file]', 'write the results as JSON, to standard output if no file is named')
  .parse()
  .opts();

/** Hundredths of a second that the CPUs have worked. */
function busyTicks() {
  const [user, nice, system] = readFileSync('/proc/stat', 'utf8').split(/\s+/).slice(1).map(Number);
  return user + nice + system;
}

/** Neither side is timed while the last sample's clean-up or background work still takes a core. */
async function quiet() {
  for (let waited = 0, calm = 0; waited < QUIET_PATIENCE_MS && calm < 2; waited += QUIET_WINDOW_MS) {
    const before = busyTicks();
    await sleep(QUIET_WINDOW_MS);
    calm = (busyTicks() - before) * 10 < QUIET_WINDOW_MS / 3 ? calm + 1 : 0;
  }
}

async function sample(side, bare) {
  let milliseconds;
  const time = async (work) => {
    await quiet();
    const start = performance.now();
    const result = await work();
    milliseconds = performance.now() - start;
    return result;
  };
  await side({ bare, time });
  return milliseconds;
}

const percentile = (samples, share) => samples.toSorted((a, b) => a - b)[Math.ceil(share * samples.length) - 1];
const rounded = (value, digits = 1) => Number(value.toFixed(digits));

async function measure(row, bare) {
  const [ours, baseline] = [[], []];
  // The first round warms the caches of both sides, and is not counted.
  for (let round = 0; round <= options.rounds; round++) {
    ours.push(await sample(row.ours, bare));
    baseline.push(await sample(row.baseline, bare));
  }
  const [value, base] = [ours, baseline].map((samples) => percentile(samples.slice(1), 0.5));
  const [p99, baselineP99] = [ours, baseline].map((samples) => rounded(percentile(samples.slice(1), 0.99)));
  const { name, limit } = row;
  return {
    name,
    value: rounded(value),
    baseline: rounded(base),
    ratio: rounded(value / base, 2),
    p99,
    baselineP99,
    limit,
  };
}

const line = (name, ...cells) =>
  console.error(name.padEnd(16) + cells.map((cell) => String(cell).padStart(10)).join(''));

const server = await TestServer.start();
let bare;
try {
  const catalog = new Catalog(new DirectoryStore(join(server.home, 'store')));
  const { snapshot } = (await catalog.resolve({ name: 'base', tag: 'default' })).build;
  await server.temporal.workflow.getHandle(`snapshot/${snapshot.id}`).result();
  bare = await BareVmm.prepare(server.home, snapshot.id);

  console.error(`${bare.driver.vmm.name} ${bare.driver.vmm.version}, ${options.rounds} rounds, in milliseconds`);
  line('', 'p50', 'p99', 'bare p50', 'bare p99', 'ratio', 'limit');
  const results = [];
  for (const row of ROWS.filter(({ name }) => name === (options.only ?? name))) {
    const result = await measure(row, bare);
    const { name, value, p99, baseline, baselineP99, ratio, limit } = result;
    line(
      name,
      value,
      p99,
      baseline,
      baselineP99,
      ratio,
      limit === undefined ? '' : `${limit}${ratio > limit ? ' MISS' : ''}`,
    );
    results.push(result);
  }
  if (options.json === true) console.log(JSON.stringify(results, null, 2));
  else if (options.json) writeFileSync(options.json, JSON.stringify(results, null, 2));
} finally {
  await bare?.stop();
  await server.destroy();
}
