// Whether a screen of the console takes longer in a large fleet. The machines are simulated, and all else is real.
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { Sandbox } from 'e2b';
import { sql } from 'kysely';
import { Database } from '../db/database.ts';
import { applyEntries } from '../domain/timeline/record.ts';
import { DirectoryStore } from '../store/directory-store.ts';
import { SandboxRecords } from '../store/sandbox-records.ts';
import { simulatedServer } from '../test/simulation/harness/index.ts';
import { openTab, signIn, startBrowser } from '../test/support/browser.ts';
import { addCrowd, crowdId, RARE_TEMPLATE } from '../test/support/crowd.ts';
import { TestPostgres } from '../test/support/postgres.ts';
import { times } from '../test/support/size.ts';
import { HOUR_MS } from './rig.ts';
import { interleave, percentile } from './timing.ts';

const SIZES = [
  { sandboxes: 100_000, steps: 10_000 },
  { sandboxes: 100, steps: 100 },
];
/** A server compares its index with Temporal a minute after its start, and would delete the crowd's open sandboxes. */
const SECOND_COMPARISON_MS = 75_000;
const STEPS_AT_ONCE = 50;
const ROW = 'tbody tr';

/** Each with its address, and what shows that it has loaded. The filters match only old sandboxes. */
const SCREENS = {
  overview: [() => '/?range=7d', '.grid.two canvas'],
  list: [() => '/sandboxes', ROW],
  metadata: [() => '/sandboxes?metadata=run%3Dfirst&metadata=trial%3D3', ROW],
  reason: [() => '/sandboxes?metadata=run%3Dfirst&reason=platform', ROW],
  running: [() => '/sandboxes?metadata=run%3Dfirst&state=running', ROW],
  template: [() => `/sandboxes?template=${RARE_TEMPLATE}`, ROW],
  steps: [({ sandboxId }) => `/sandboxes/${sandboxId}`, 'button.entry'],
  failed: [({ sandboxId }) => `/sandboxes/${sandboxId}?failed=true`, 'button.entry'],
  forks: [() => `/sandboxes/${crowdId(0)}/forks`, '.tree li li'],
  teams: [() => '/teams', ROW],
  usage: [() => '/usage', ROW],
  month: [() => '/usage?days=30', ROW],
  'by-template': [() => '/usage?days=30&by=template', ROW],
  'by-metadata': [() => '/usage?days=30&by=metadata.run', ROW],
};

async function addSteps({ home }, id, count) {
  const records = new SandboxRecords(new DirectoryStore(join(home, 'store')));
  const entriesOf = (step) => {
    const [key, at] = [String(step), Date.now()];
    return [
      { type: 'begin', key, at, epoch: 1, start: { kind: 'command', command: `python step.py --number ${step}` } },
      { type: 'end', key, at, outcome: { exitCode: step === 0 ? 1 : 0, stdout: 'output\n'.repeat(40) } },
    ].map((event, half) => ({ writer: 'bench', number: 2 * step + half, event }));
  };
  for (let first = 0; first < count; first += STEPS_AT_ONCE) {
    await records.update(id, (record) =>
      applyEntries(record, times(STEPS_AT_ONCE, (at) => entriesOf(first + at)).flat()),
    );
  }
}

async function fill(server, { sandboxes, steps }) {
  const { E2B_API_KEY: apiKey } = server.env;
  const sandbox = await Sandbox.create({ apiKey, apiUrl: server.url, sandboxUrl: server.url, timeoutMs: HOUR_MS });
  await addSteps(server, sandbox.sandboxId, steps);
  const database = await Database.open({ home: server.home, databaseUrl: server.settings.AENV_DATABASE_URL });
  try {
    await addCrowd(database, sandboxes);
    // As autovacuum would by itself, within a minute.
    for (const table of server.settings.AENV_DATABASE_URL
      ? ['sandboxes', 'sandbox_metadata', 'usage_sandboxes', 'usage_metadata', 'runs']
      : [])
      await database.run((db) => sql`vacuum analyze ${sql.table(table)}`.execute(db));
  } finally {
    await database.close();
  }
  return sandbox;
}

// These two run in the page. Playwright's own waits back off, which would blur the time.
async function untilShown(selector) {
  while (!document.querySelector(selector)) await new Promise(requestAnimationFrame);
}

const slowestCall = () =>
  Math.max(
    ...performance
      .getEntriesByType('resource')
      .flatMap((entry) => (entry.initiatorType === 'fetch' ? entry.duration : [])),
  );

async function compare(browser, servers, prefix, rounds) {
  const sides = [];
  for (const [at, server] of servers.entries()) sides.push({ server, sandbox: await fill(server, SIZES[at]) });
  const rows = [];
  for (const [name, [pathOf, shown]] of Object.entries(SCREENS)) {
    const calls = sides.map(() => []);
    const pages = await Promise.all(sides.map(() => openTab(browser)));
    for (const [at, { server, sandbox }] of sides.entries())
      await signIn(pages[at], `${server.url}/console${pathOf(sandbox)}`, server.env.E2B_API_KEY);
    const loads = pages.map((page, at) => async (time) => {
      const load = () => page.reload({ waitUntil: 'commit' }).then(() => page.evaluate(untilShown, shown));
      // A load leaves no work behind to wait for.
      await time(load, { atOnce: true });
      calls[at].push(await page.evaluate(slowestCall));
    });
    const samples = await interleave({ rounds }, ...loads);
    const [large, small] = calls.map((each) => Math.round(percentile(each, 0.5)));
    rows.push({
      name: `console-${prefix}${name}`,
      ...samples,
      note: `its slowest call took ${large} ms, and ${small}`,
    });
    await Promise.all(pages.map((page) => page.context().close()));
  }
  return rows;
}

export const CONSOLE_ROW = {
  name: 'console',
  atMost: 1.5,
  ownServers: true,
  async run(_rig, rounds = 9) {
    const [browser, postgres] = await Promise.all([startBrowser(), TestPostgres.start()]);
    const servers = [];
    try {
      const urls = [undefined, undefined, await postgres.createDatabase(), await postgres.createDatabase()];
      for (const url of urls) servers.push(await simulatedServer(url && { AENV_DATABASE_URL: url }));
      await sleep(SECOND_COMPARISON_MS);
      const onSqlite = await compare(browser, servers.slice(0, 2), '', rounds);
      return [...onSqlite, ...(await compare(browser, servers.slice(2), 'pg-', rounds))];
    } finally {
      for (const server of servers) await server.destroy();
      await Promise.all([browser.close(), postgres.destroy()]);
    }
  },
};
