// The console's screens in Chromium, against the real servers. test/e2e/console.test.ts has what needs a real disk or shell.
import { readFileSync } from 'node:fs';
import { Sandbox } from 'e2b';
import { afterAll, beforeAll, describe, expect, onTestFinished, test } from 'vitest';
import { button, link, openTab, rowsOf, shows, signIn, startBrowser } from '../support/browser.ts';
import { eventually } from '../support/server.ts';
import { times } from '../support/size.ts';
import { addKey, addTeam } from '../support/teams.ts';
import { guestPageTests } from './console/guest-pages.ts';
import { simulatedServer } from './harness/index.ts';

const MARKUP = '<img/src=x/onerror=alert(1)><b>bold</b>';

const world = {};
let server, rootKey;
beforeAll(async () => {
  [server, world.browser] = await Promise.all([
    simulatedServer({ AENV_PERSIST_ATTEMPTS: 1, AENV_MAX_GUEST_MEMORY: '64GiB' }),
    startBrowser(),
  ]);
  world.server = server;
  rootKey = server.env.E2B_API_KEY;
});
afterAll(() => Promise.all([world.browser?.close(), server?.destroy()]));

const create = ({ options }, metadata, more) => Sandbox.create({ ...options, timeoutMs: 3_600_000, metadata, ...more });
const summaryOf = async ({ sandboxId }) => (await server.api('GET', `/sandboxes/${sandboxId}/summary`)).body;
const inMenu = (page, name) => link(page.getByRole('navigation', { name: 'Console' }), name);
const dialog = (page) => page.getByRole('dialog');

async function newTab(options) {
  const page = await openTab(world.browser, options);
  onTestFinished(async () => {
    await page.context().close();
    expect(page.faults).toEqual([]);
  });
  return page;
}

async function open(key, path = '', options) {
  const page = await newTab(options);
  await signIn(page, `${server.url}/console${path}`, key);
  return page;
}

test('the printed address asks for a key, which lasts through a reload and until it is revoked or signed out', async () => {
  const [, url] = /the console on (\S+)/.exec(server.log);
  const { key } = await addKey(server, 'brief');
  const page = await newTab();
  await page.goto(url);
  await page.getByLabel('API key').fill('e2b_wrong');
  await button(page, 'Sign in').click();
  await shows(page, 'does not know that key');
  await signIn(page, server.url, key);
  await inMenu(page, 'Snapshots').click();
  await page.reload();
  await shows(page, 'No snapshots yet');
  await button(page, 'Sign out').click();
  await page.goBack();
  await page.reload();
  await signIn(page, undefined, key);
  await server.api('DELETE', '/keys/brief');
  await shows(page, 'no longer takes that key');
});

test('each list says that it loads, that it failed, and which command fills it', async () => {
  const page = await open((await addTeam(server, 'empty')).key, '/nowhere', { viewport: { width: 380, height: 700 } });
  for (const [name, path, command] of [
    ['Overview', '/stats', 'aenv start base'],
    ['Sandboxes', '/v2/sandboxes', 'aenv start base'],
    ['Templates', '/v2/templates', 'aenv pull ubuntu'],
    ['Snapshots', '/snapshots', 'aenv snapshot create'],
    ['Usage', '/usage', 'aenv start base'],
  ]) {
    const [isCall, mayFail] = [({ pathname }) => pathname === path, Promise.withResolvers()];
    await page.route(isCall, (route) => mayFail.promise.then(() => route.abort()), { times: 1 });
    await inMenu(page, name).click();
    await shows(page, 'Loading…');
    mayFail.resolve();
    await button(page, 'Try again').click();
    await shows(page, command);
    expect(await page.evaluate(() => document.documentElement.scrollWidth), name).toBe(380);
  }
});

test('a filter is in the address, and all that match are paused, resumed and killed after their count', async () => {
  const team = await addTeam(server, 'runs');
  const run = `a&b=c %20 ${MARKUP}`;
  const [other] = await Promise.all([create(team, { run: 'other' }), ...times(3, () => create(team, { run }))]);
  const page = await open(rootKey, '/sandboxes');
  await page.getByLabel('Team').selectOption('runs');
  await expect.poll(() => rowsOf(page, 'Sandboxes').count()).toBe(4);
  await page.getByLabel('Metadata').fill(`run=${run}`);
  await page.keyboard.press('Enter');
  await page.waitForURL(/metadata=/);
  await page.reload();
  const states = () => rowsOf(page, 'Sandboxes').locator('.badge').allTextContents();
  await expect.poll(states).toEqual(Array(3).fill('running'));
  expect(await page.locator('main img, main b').count()).toBe(0);

  for (const [verb, state] of Object.entries({ Pause: 'paused', Resume: 'running', Kill: 'killed' })) {
    await button(page, `${verb} all…`).press('Enter');
    await button(dialog(page), `${verb} 3 sandboxes`).press('Enter');
    await shows(dialog(page), '3 of 3');
    await page.keyboard.press('Escape');
    await expect.poll(states).toEqual(Array(3).fill(state));
  }
  expect(await summaryOf(other)).toMatchObject({ state: 'running' });
  await page.getByLabel('End reason').selectOption('platform');
  await shows(page, 'No sandbox matches');
});

test('a kill of all that match does nothing if more match than it was confirmed for', async () => {
  const team = await addTeam(server, 'recounted');
  const [running, paused] = await Promise.all(times(2, () => create(team)));
  await paused.pause();
  const page = await open(team.key, '/sandboxes?state=running');
  await button(page, 'Kill all…').click();
  await button(dialog(page), 'Kill 1 sandbox').waitFor();
  await paused.connect();
  await button(dialog(page), 'Kill 1 sandbox').click();
  await shows(dialog(page), 'nothing was done');
  await button(dialog(page), 'Kill 2 sandboxes').waitFor();
  for (const sandbox of [running, paused]) expect(await summaryOf(sandbox)).toMatchObject({ state: 'running' });
});

test('a kill of all that match does nothing if it is stopped while it counts again', async () => {
  const team = await addTeam(server, 'stopped');
  const sandbox = await create(team);
  const page = await open(team.key, '/sandboxes');
  await button(page, 'Kill all…').click();
  await button(dialog(page), 'Kill 1 sandbox').waitFor();
  const [mayCount, changes] = [Promise.withResolvers(), []];
  await page.route(/count.*startedBefore/, (route) => mayCount.promise.then(() => route.continue()));
  page.on('request', (request) => request.method() === 'POST' && changes.push(request.url()));
  await button(dialog(page), 'Kill 1 sandbox').click();
  await button(dialog(page), 'Stop').click();
  const recount = page.waitForResponse(/count.*startedBefore/);
  mayCount.resolve();
  await (await recount).finished();
  await page.waitForResponse(/v2\/sandboxes\?/);
  expect(changes).toEqual([]);
  expect(await summaryOf(sandbox)).toMatchObject({ state: 'running' });
});

test('a resume asks first if its timeout would kill the sandbox', async () => {
  const team = await addTeam(server, 'resumed');
  const [kills, pauses] = await Promise.all([create(team), create(team, {}, { lifecycle: { onTimeout: 'pause' } })]);
  await Promise.all([kills.pause(), pauses.pause()]);
  const page = await open(team.key, '/sandboxes');
  await button(page, `Resume ${pauses.sandboxId}`).click();
  await button(page, `Pause ${pauses.sandboxId}`).waitFor();
  await button(page, `Resume ${kills.sandboxId}`).click();
  await shows(dialog(page), 'It is killed then');
  expect(await summaryOf(kills)).toMatchObject({ state: 'paused' });
  await button(dialog(page), 'Resume').click();
  await button(page, `Pause ${kills.sandboxId}`).waitFor();
});

test('a terminal says when it cannot keep its sandbox from timing out', async () => {
  const team = await addTeam(server, 'hurried');
  const { sandboxId } = await create(team);
  await server.api('PATCH', '/admin/teams/hurried', { quotas: { maxTtlSeconds: 60 } });
  const page = await open(team.key, `/sandboxes/${sandboxId}/terminal`);
  // Held, since a simulated guest has no shell.
  await page.route(/process\.Process/, () => undefined);
  await button(page, 'Open a terminal').click();
  await shows(page, /timeout could not be extended.*max-ttl/);
});

test('a timeline pages its steps, finds those that failed and shows their output as text, and a tree its forks', async () => {
  const team = await addTeam(server, 'steps');
  const sandbox = await create(team, { 'aenv.recordOutput': 'true' });
  const [fork] = await sandbox.fork();
  await sandbox.files.write('/page', `\x1b[31m${MARKUP}\u202e`);
  await expect(sandbox.commands.run('cat /page && exit 3 \x1b]hidden\x07')).rejects.toThrow();
  for (let step = 0; step < 55; step++) await sandbox.commands.run('true');

  const page = await open(team.key, `/sandboxes/${sandbox.sandboxId}`);
  const steps = page.getByRole('button', { name: /^Step / });
  await button(page, /^Step 57\b/).waitFor();
  expect(await steps.count()).toBe(50);
  await button(page, 'Older').click();
  await shows(page, 'Start from base');
  const mayAnswer = Promise.withResolvers();
  await page.route(/steps\?.*failed=true/, (route) => mayAnswer.promise.then(() => route.continue()), { times: 1 });
  await button(page, 'Failed').click();
  await expect.poll(() => page.getByLabel('Timeline').evaluate((list) => getComputedStyle(list).opacity)).toBe('0.4');
  mayAnswer.resolve();
  await expect.poll(() => steps.allTextContents()).toEqual([expect.stringContaining('exit 3')]);
  await steps.press('Enter');
  expect(await page.getByRole('group', { name: 'Output' }).textContent()).toBe(`${MARKUP}\\u202e`);
  expect(await page.getByRole('group', { name: 'What it was asked' }).textContent()).toContain('\\u001b]hidden');

  await link(page, 'Forks').click();
  await link(page.getByRole('list', { name: 'Fork tree' }), fork.sandboxId).click();
  await shows(page, `Start as a fork of ${sandbox.sandboxId}`);
});

test('no tab wakes a sandbox or keeps it from going idle, and only a click resumes one for a terminal', async () => {
  const team = await addTeam(server, 'sleepy');
  const paused = await create(team, {}, { lifecycle: { onTimeout: 'pause', autoResume: true } });
  await paused.pause();
  const idle = await create(team, { 'aenv.idleSeconds': '6' });
  const page = await open(team.key, `/sandboxes/${idle.sandboxId}/metrics`);
  const traffic = [];
  page.on('request', (request) => request.headers()['e2b-sandbox-id'] && traffic.push(request.headers()));
  await page.getByText('suspended', { exact: true }).waitFor();

  for (const [sandbox, offer] of [
    [idle, 'Wake it and open a terminal'],
    [paused, 'Resume it and open a terminal'],
  ]) {
    await inMenu(page, 'Sandboxes').click();
    await link(page, sandbox.sandboxId).click();
    for (const tab of ['Metrics', 'Forks', 'Files', 'Ports', 'Terminal']) {
      await link(page, tab).click();
      await page.locator('.tabs .active', { hasText: tab }).waitFor();
      await expect.poll(() => page.locator('.loading').count()).toBe(0);
    }
    await button(page, offer).waitFor();
    const { events } = (await team.api('GET', `/sandboxes/${sandbox.sandboxId}/events`)).body;
    expect(events.map(({ type }) => type)).toEqual(['start', sandbox === idle ? 'suspend' : 'pause']);
  }
  expect(traffic).toEqual([]);
  await button(page, 'Resume it and open a terminal').click();
  expect(await eventually(() => traffic[0])).not.toHaveProperty('x-api-key');
  expect(await summaryOf(paused)).toMatchObject({ state: 'running' });
});

test('the overview counts what happened, and retries a failed snapshot', async () => {
  const team = await addTeam(server, 'watched');
  const [sandbox, crashed] = await Promise.all([create(team), create(team)]);
  await server.simulation.machines(crashed.sandboxId)[0].kill();
  onTestFinished(() => server.steps.reset());
  server.steps.fail('blocks.compress', { every: true });
  await sandbox.createSnapshot({ name: 'unlucky' });

  const page = await open(rootKey, '/?team=watched', { colorScheme: 'dark' });
  await shows(rowsOf(page, 'Failed snapshots'), 'made to fail');
  await inMenu(page, 'Snapshots').click();
  await page.getByLabel('Team').selectOption('watched');
  await shows(rowsOf(page, 'Snapshots'), 'made to fail');
  await inMenu(page, 'Overview').click();
  await page.getByLabel('Team').selectOption('watched');
  await link(page, 'machine-failed 1').waitFor();
  await page.getByRole('img', { name: 'Disk in use of each host over time' }).locator('canvas').waitFor();
  server.steps.reset();
  await button(page, /^Retry /).click();
  await expect.poll(async () => (await team.api('GET', '/snapshots/unlucky')).body.durability).toBe('durable');
  await link(page, /^Platform failures/).click();
  await expect
    .poll(() => rowsOf(page, 'Sandboxes').allTextContents())
    .toEqual([expect.stringContaining(crashed.sandboxId)]);

  // The link has the overview's range, and so leaves out what ended before it.
  const url = new URL(page.url());
  expect(Date.parse(url.searchParams.get('endedAfter'))).toBeGreaterThan(Date.now() - 2 * 3_600_000);
  url.searchParams.set('endedAfter', new Date().toISOString());
  const later = await open(rootKey, `/sandboxes${url.search}`);
  await shows(later, 'No sandbox matches');
  await button(later, /^Remove the filter ended since/).click();
  await link(later, crashed.sandboxId).waitFor();
});

test("a build's log grows while it runs, also after a failed read, and its tag then starts a sandbox", async () => {
  const team = await addTeam(server, 'builders');
  const { templateID, buildID } = (await team.api('POST', '/v3/templates', { name: 'app', cpuCount: 1, memoryMB: 256 }))
    .body;
  const page = await open(team.key, '/templates');
  await link(page, 'app').click();
  await shows(page, 'Nothing is logged yet');
  await page.route(/status\?/, (route) => route.abort());
  await shows(page, 'This may be out of date');
  await page.unrouteAll();
  const steps = [{ type: 'RUN', label: 'RUN', argv: ['/bin/sh', '-c', 'echo compiled'] }];
  await team.api('POST', `/v2/templates/${templateID}/builds/${buildID}`, {
    stages: [{ from: { template: 'base' }, steps }],
  });
  await shows(page.getByRole('log'), 'compiled');
  await shows(rowsOf(page, 'Tags'), 'durable');
  await button(page, 'Start a sandbox').click();
  await button(dialog(page), 'Start').click();
  await button(page, 'Open a terminal').waitFor();
  expect((await team.api('GET', '/v2/sandboxes')).body).toMatchObject([{ templateID }]);
});

test('the root key adds a team and its key, drains a host and downloads usage, and that key can only look', async () => {
  const page = await open(rootKey, '/teams');
  await button(page, 'Add a team').click();
  await page.keyboard.type('research');
  await page.getByLabel('Memory, in GiB').fill('1.5');
  await page.keyboard.press('Enter');
  await shows(rowsOf(page, 'Teams'), 'of 1.5 GiB');

  await inMenu(page, 'Keys').click();
  await button(page, 'Add a key').click();
  await page.keyboard.type('board');
  await dialog(page).getByLabel('Team').selectOption('research');
  await page.getByLabel('Read-only').check();
  await button(dialog(page), 'Add').click();
  const key = await dialog(page).locator('code').textContent();
  await page.keyboard.press('Escape');

  const { sandboxId } = await create(await addKey(server, 'writer', { team: 'research' }));
  await inMenu(page, 'Usage').click();
  const [download] = await Promise.all([page.waitForEvent('download'), button(page, 'Download CSV').click()]);
  expect(readFileSync(await download.path(), 'utf8')).toContain('"research"');

  await inMenu(page, 'Hosts').click();
  await button(page, /^Drain /).click();
  await button(dialog(page), 'Drain').click();
  await button(page, /^Undrain /).click();
  await expect.poll(() => server.node()).toMatchObject({ state: 'ready' });

  await button(page, 'Sign out').click();
  await signIn(page, undefined, key);
  await shows(page, 'This needs the root key');
  await inMenu(page, 'Sandboxes').click();
  await link(page, sandboxId).waitFor();
  expect([await rowsOf(page, 'Sandboxes').count(), await button(page, /^(Pause|Kill) /).count()]).toEqual([1, 0]);
  await link(page, sandboxId).click();
  await link(page, 'Terminal').click();
  await shows(page, 'A read-only key cannot open a terminal');
});

describe("a guest's page on the API's origin", () => guestPageTests(world));
