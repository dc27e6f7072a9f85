// scripts/installs.ts has made the two installs. They take turns on one home, as in an upgrade.
import { existsSync, globSync, mkdtempSync, rmSync, statSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { Sandbox } from 'e2b';
import { execa } from 'execa';
import { afterAll, beforeEach, expect, test } from 'vitest';
import { VERSION, VERSION_HEADER } from '../../config/version.ts';
import { link, openTab, signIn, startBrowser } from '../support/browser.ts';
import { marked, output, TestServer } from '../support/server.ts';

const { AENV_TEST_INSTALLS: installs } = process.env;
const WITH_A_START = { timeout: 400_000 };

const cwd = mkdtempSync(join(tmpdir(), 'aenv-elsewhere-'));
const installed = (prefix) => ({ program: join(installs, prefix, 'bin/aenv'), cwd });

let server;
let survivor;
beforeEach(({ skip }) => skip(!installs, 'needs the installs that `npm test` and `npm test -- install` make'));
afterAll(async () => {
  await server?.destroy();
  rmSync(cwd, { recursive: true });
});

const aenv = async (...args) => {
  const env = { ...server.env, AENV_URL: server.url, HOME: cwd };
  const { stdout, stderr } = await execa(server.launch.program, args, { cwd, env, stdin: 'ignore' });
  expect(stderr).not.toContain('warning');
  return stdout;
};

async function expectConsole() {
  const browser = await startBrowser();
  try {
    const page = await openTab(browser);
    await signIn(page, `${server.url}/console/templates`, server.env.E2B_API_KEY);
    await link(page, 'base').waitFor();
    expect(page.faults).toEqual([]);
  } finally {
    await browser.close();
  }
}

async function mainJob() {
  await expectConsole();
  const { sandbox, expectIntact } = await marked({ timeoutMs: 900_000 });
  expect(await aenv('exec', sandbox.sandboxId, 'echo', 'hello')).toBe('hello');
  await sandbox.pause();
  await sandbox.connect({ timeoutMs: 900_000 });
  const [fork] = await sandbox.fork();
  const clone = await Sandbox.create((await sandbox.createSnapshot()).snapshotId);
  for (const copy of [fork, clone]) {
    await expectIntact(copy);
    await copy.kill();
  }
  return { sandbox, expectIntact };
}

test.for(['tarball', 'git'])('the install from a %s holds all that is not compiled, and no more', (prefix) => {
  const folder = join(installs, prefix, 'lib/node_modules/aenv');
  const shipped = globSync(['{bin,deploy,docs,examples,host,templates}/**', 'native/{Cargo.*,crates/*/src/**}'])
    .filter((path) => statSync(path).isFile())
    .filter((path) => !/^host\/(.*\.ts$|envd\/proto\/)|__pycache__|node_modules/.test(path));
  expect(shipped.filter((path) => !existsSync(join(folder, path)))).toEqual([]);
  expect(globSync(['test', 'bench', 'native/target', 'node_modules/{vitest,react,esbuild}'], { cwd: folder })).toEqual(
    [],
  );
});

test("the tarball's aenv serves the main job from another folder", WITH_A_START, async () => {
  server = await TestServer.start({}, installed('tarball'));
  survivor = await mainJob();

  const blockd = server.processes().find(({ command }) => command.includes('aenv-blockd keep'));
  expect(await aenv('--version')).toBe(VERSION);
  expect((await server.api('GET', '/nodes')).headers.get(VERSION_HEADER)).toBe(VERSION);
  expect((await execa(blockd.command.split(' ')[0], ['--version'])).stdout).toBe(`aenv-blockd ${VERSION}`);
});

test("after a stop for a restart, the git URL's aenv adopts the machines and does the same", WITH_A_START, async () => {
  const { sandbox, expectIntact } = survivor;
  const vmm = server.vmmOf(sandbox.sandboxId);
  const { pid } = await sandbox.commands.run('until [ -e go ]; do sleep 1; done; echo on', {
    background: true,
    timeoutMs: 0,
  });

  // To the server alone, as systemd sends it.
  server.process.kill('SIGUSR2');
  expect((await server.exit)[0]).toBe(0);
  expect(server.vmmOf(sandbox.sandboxId)).toBe(vmm);
  server.launch = installed('git');
  await server.start();

  expect(server.vmmOf(sandbox.sandboxId)).toBe(vmm);
  await expectIntact();
  const command = await sandbox.commands.connect(pid, { timeoutMs: 0 });
  await output(sandbox, 'touch go');
  expect((await command.wait()).stdout).toBe('on\n');
  await sandbox.kill();
  await (await mainJob()).sandbox.kill();
});
