// A new user's way through the console, in Chromium, on real machines.
import { Sandbox } from 'e2b';
import { afterAll, beforeAll, expect, test } from 'vitest';
import { button, link, openTab, rowsOf, shows, signIn, startBrowser } from '../support/browser.ts';
import { TestServer } from '../support/server.ts';

const HOG = 'tail /dev/zero; exit $?';

let server, browser;
beforeAll(async () => {
  [server, browser] = await Promise.all([TestServer.withBase(), startBrowser()]);
});
afterAll(() => Promise.all([browser?.close(), server?.destroy()]));

async function failedTrial() {
  const metadata = { trial: '17', 'aenv.checkpoints': 'true', 'aenv.recordOutput': 'true' };
  const trial = await Sandbox.create({ metadata, timeoutMs: 3_600_000 });
  await trial.files.write('train.conf', 'epochs = 3\nbatch = 8\n');
  await trial.commands.run('sed -i s/8/4096/ train.conf', { timeoutMs: 0 });
  await expect(trial.commands.run(HOG, { timeoutMs: 0 })).rejects.toThrow('ran out of memory');
  await trial.kill();
  return trial.sandboxId;
}

test(
  'finds a failed trial, shows why it failed, starts from before that, and leads to its history',
  { timeout: 480_000 },
  async () => {
    const [id] = await Promise.all([
      failedTrial(),
      Sandbox.create({ metadata: { trial: '18' } }).then((other) => other.kill()),
    ]);
    const key = server.env.E2B_API_KEY;
    const page = await openTab(browser, { httpCredentials: { username: 'any', password: key } });
    await signIn(page, /the console on (\S+)/.exec(server.log)[1], key);

    await link(page, 'Sandboxes').click();
    await page.getByLabel('Metadata').fill('trial=17');
    await page.keyboard.press('Enter');
    await expect.poll(() => rowsOf(page, 'Sandboxes').allTextContents()).toEqual([expect.stringContaining(id)]);
    await link(page, id).click();

    await shows(button(page, /out-of-memory/), HOG);
    await button(page, /^Step 2\b/).click();
    const patch = page.getByRole('group', { name: 'Changes to /home/user/train.conf' });
    await patch.waitFor();
    expect(await patch.locator('code').allTextContents()).toEqual(['  epochs = 3', '- batch = 8', '+ batch = 4096']);

    await button(page, 'Start a sandbox from this step').click();
    await button(page.getByRole('dialog'), 'Start').click();
    await button(page, 'Open a terminal').click();
    const terminal = page.locator('.xterm-rows');
    await shows(terminal, '$');
    // The colour is one that xterm.js sets inline, which the content security policy must not get in the way of.
    await page.keyboard.type(`printf '\\e[38;2;9;99;199m%s\\e[m\\n' "$(grep batch train.conf | tr a-z A-Z)é"\n`);
    await shows(terminal, 'BATCH = 4096é');
    expect(await terminal.getByText(/^BATCH/).evaluate((span) => getComputedStyle(span).color)).toBe('rgb(9, 99, 199)');
    await page.keyboard.type(
      `perl -MSocket -e 'socket S,2,1,0; bind S,sockaddr_in(8080,INADDR_ANY); listen S,1; print uc "up\\n"; sleep'\n`,
    );
    await shows(terminal, /^UP/);

    await link(page, 'Ports').click();
    await link(rowsOf(page, 'Ports'), /^http:\/\/8080-/).waitFor();
    await link(page, 'Files').click();
    for (const name of ['home', 'user', 'train.conf']) await link(rowsOf(page, 'Files'), name).click();
    await shows(page.getByRole('group', { name: 'The file' }), 'batch = 4096');

    const branch = await Sandbox.connect(await page.getByRole('heading', { level: 1 }).textContent());
    const [history] = await Promise.all([
      page.context().waitForEvent('page'),
      link(page, 'History in Temporal UI').click(),
    ]);
    await shows(history, `sandbox/${branch.sandboxId}`);
    await history.close();

    await link(page, 'Forks').click();
    await link(page, 'from step 2').click();
    await expect.poll(async () => (await branch.commands.list()).length).toBe(0);
    expect(page.faults).toEqual([]);
  },
);

test('a directory and a file are read from a paused sandbox, which stays paused', { tags: ['full'] }, async () => {
  const sandbox = await Sandbox.create({ timeoutMs: 3_600_000, lifecycle: { onTimeout: 'pause', autoResume: true } });
  await sandbox.commands.run(
    'mkdir -p d/zz && cd d && touch $(seq 1000) && ln -s zz link && head -c 5M /dev/zero > large',
    { timeoutMs: 0 },
  );
  const at = (route, path) => `/sandboxes/${sandbox.sandboxId}/${route}?path=/home/user/${path}`;
  const read = (path) => fetch(server.url + at('files', path), { headers: { 'x-api-key': server.env.E2B_API_KEY } });
  expect((await read('d/large')).status).toBe(409);
  await sandbox.pause();

  expect((await (await read('d/large')).bytes()).length).toBe(5 << 20);
  const first = await server.api('GET', at('files/list', 'd'));
  expect([first.body.entries[0], first.body.total]).toEqual([{ name: 'zz', type: 'directory', size: 0 }, 1003]);
  const second = await server.api('GET', `${at('files/list', 'd')}&nextToken=${first.headers.get('x-next-token')}`);
  expect(second.body.entries.slice(1)).toEqual([
    { name: 'large', type: 'file', size: 5 << 20 },
    { name: 'link', type: 'link', size: 0 },
  ]);
  const statusOf = async (path) => (await server.api('GET', at('files/list', path))).status;
  expect([await statusOf('d/link'), await statusOf('d/large'), await statusOf('none')]).toEqual([200, 400, 404]);
  expect((await sandbox.getInfo()).state).toBe('paused');
});
