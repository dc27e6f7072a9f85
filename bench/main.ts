import { writeFileSync } from 'node:fs';
import { isDeepStrictEqual } from 'node:util';
import { Command, InvalidArgumentError, Option } from 'commander';
import { COLD_HOST_ROW } from './cold-host.ts';
import { COMPOSE_ROW } from './compose.ts';
import { CONSOLE_ROW } from './console.ts';
import { CPU_ROWS } from './cpu.ts';
import { DENSITY_ROWS, memoryInUse } from './density.ts';
import { FLEET_ROW } from './fleet.ts';
import { GROWTH_ROW } from './growth.ts';
import { HISTORY_ROW } from './history.ts';
import { MODULES_ROW } from './modules.ts';
import { ORCHESTRATION_ROW } from './orchestration.ts';
import { Rig } from './rig.ts';
import { START_ROWS } from './starts.ts';
import { STORAGE_ROWS } from './storage.ts';
import { TEAMS_ROW } from './teams.ts';
import { TIMELINE_ROWS } from './timeline.ts';
import { percentile } from './timing.ts';
import { VOLUME_ROWS } from './volumes.ts';

const ROWS = [
  ...START_ROWS,
  ...STORAGE_ROWS,
  ...VOLUME_ROWS,
  ...CPU_ROWS,
  ...TIMELINE_ROWS,
  TEAMS_ROW,
  COMPOSE_ROW,
  COLD_HOST_ROW,
  MODULES_ROW,
  ...DENSITY_ROWS,
  ORCHESTRATION_ROW,
  FLEET_ROW,
  GROWTH_ROW,
  CONSOLE_ROW,
  HISTORY_ROW,
];

function wholeNumber(text) {
  if (!/^[1-9]\d*$/.test(text)) throw new InvalidArgumentError('It must be a whole number.');
  return Number(text);
}

const options = new Command('npm run bench --')
  .addOption(new Option('--only <name...>', 'run only these rows').choices(ROWS.map(({ name }) => name)))
  .option('--rounds <count>', "samples of each side, in place of each row's own number", wholeNumber)
  .option('--json [file]', 'write the results as JSON, to standard output if no file is named')
  .parse()
  .opts();

const rounded = (value, digits = 1) => Number(value.toFixed(digits));

function summarise({ name, unit = 'ms', atMost, atLeast, ours, baseline: theirs, note }) {
  const [value, baseline] = [ours, theirs].map((samples) => percentile(samples, 0.5));
  const [p99, baselineP99] = [ours, theirs].map((samples) => rounded(percentile(samples, 0.99)));
  const ratio = rounded(value / baseline, 2);
  return {
    name,
    value: rounded(value),
    baseline: rounded(baseline),
    ratio,
    unit,
    p99,
    baselineP99,
    samples: ours.length,
    atMost,
    atLeast,
    note,
  };
}

const line = (name, ...cells) =>
  console.error(name.padEnd(19) + cells.map((cell) => String(cell).padStart(10)).join(''));

function print({ name, unit, value, p99, baseline, baselineP99, ratio, atMost, atLeast, note }) {
  const target = (atMost && `<= ${atMost}`) ?? (atLeast && `>= ${atLeast}`) ?? '';
  line(name, unit, value, p99, baseline, baselineP99, ratio, target, ratio > atMost || ratio < atLeast ? 'MISSED' : '');
  if (note) console.error(`  ${note}`);
}

let current;

async function stopRig() {
  await current?.stop();
  current = undefined;
}

/** Rows with the same settings share a server, unless they measure all that it holds. */
async function rigFor({ settings, alone, ownServers }) {
  if (alone || ownServers || current?.alone || !isDeepStrictEqual(current?.settings, settings)) await stopRig();
  if (ownServers || current) return current;
  const memoryBefore = memoryInUse();
  return (current = Object.assign(await Rig.start(settings), { settings, alone, memoryBefore }));
}

const results = [];
line('', 'unit', 'p50', 'p99', 'base p50', 'base p99', 'ratio', 'target');
for (const row of ROWS.filter(({ name }) => options.only?.includes(name) ?? true)) {
  try {
    for (const measured of [await row.run(await rigFor(row), options.rounds)].flat()) {
      results.push(summarise({ ...row, ...measured }));
      print(results.at(-1));
    }
  } catch (error) {
    // A whole run takes hours, so the other rows go on, without what this one has left.
    console.error(`${row.name} FAILED:`, error);
    process.exitCode = 1;
    await stopRig();
  }
  if (typeof options.json === 'string') writeFileSync(options.json, JSON.stringify(results, null, 2));
}
await stopRig();
if (options.json === true) console.log(JSON.stringify(results, null, 2));
