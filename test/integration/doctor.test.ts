import { once } from 'node:events';
import { mkdirSync, mkdtempSync, readdirSync, rmSync, writeFileSync } from 'node:fs';
import { createServer } from 'node:net';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { execa } from 'execa';
import { afterAll, expect, onTestFinished, test } from 'vitest';
import { TestPostgres } from '../support/postgres.ts';
import { AENV } from '../support/server.ts';

const folder = mkdtempSync(join(tmpdir(), 'aenv-doctor-'));
afterAll(() => rmSync(folder, { recursive: true }));

async function doctor(args, prefix = []) {
  const [file, ...rest] = [...prefix, process.execPath, AENV, 'doctor', '-o', 'json', ...args];
  const env = { AENV_HOME: join(folder, 'home'), AENV_CONFIG: '/dev/null', AENV_VMM: 'qemu' };
  const { exitCode, stdout } = await execa(file, rest, { env, reject: false });
  const findings = JSON.parse(stdout);
  const said = (status) =>
    Object.fromEntries(findings.filter((found) => found.status === status).map(({ check, text }) => [check, text]));
  return { exitCode, ok: said('ok'), warnings: said('warning'), problems: said('problem') };
}

test('the doctor passes a machine that serves, warns of a firewall that drops, and makes nothing', async () => {
  const rules =
    'add table inet filter; add chain inet filter forward { type filter hook forward priority 0; policy drop; }';
  const firewalled = ['unshare', '--net', 'sh', '-c', `ip link set lo up && nft '${rules}' && exec "$@"`, 'sh'];
  const { exitCode, ok, warnings, problems } = await doctor([], firewalled);
  expect([exitCode, problems]).toEqual([0, {}]);
  expect(ok.vmm).toMatch(/^QEMU.* because AENV_VMM is qemu/);
  expect(ok.volumes ?? warnings.volumes).toContain(join(folder, 'home/volumes'));
  expect(warnings.firewall).toContain('insert rule inet filter forward iifname "aenv*" accept');
  expect(readdirSync(folder)).not.toContain('home');
});

test('the doctor finds every problem in one run, and names each setting as it was written', async () => {
  const taken = createServer().listen(0, '127.0.0.1');
  await once(taken, 'listening');
  onTestFinished(() => void taken.close());
  const config = join(folder, 'aenv.toml');
  writeFileSync(config, 'tls_cert = "none.crt"\ntls_key = "none.key"\nkernel = "aenv.toml"');
  const flags = ['--config', config, '--port', String(taken.address().port), '--network-range', '127.0.0.0/16'];
  const { exitCode, problems } = await doctor(flags);
  expect(exitCode).toBe(1);
  expect(problems).toEqual({
    ports: expect.stringMatching(/is in use; .* change --port/),
    tls: `tls_cert in ${config}: ${join(folder, 'none.crt')} does not exist.`,
    'guest kernel': expect.stringContaining(`point kernel in ${config} at one`),
    network: expect.stringMatching(/^--network-range .* choose an unused range/),
  });
});

test("the doctor checks an API server's database without changing it, and a home's too", async () => {
  const postgres = await TestPostgres.start();
  onTestFinished(() => postgres.destroy());
  const home = join(folder, 'damaged');
  mkdirSync(join(home, 'db'), { recursive: true });
  writeFileSync(join(home, 'db/aenv.db'), 'x'.repeat(4096));
  const asApi = (url) => doctor(['--role', 'api'], url ? ['env', `AENV_DATABASE_URL=${url}`] : []);
  await postgres.query("create role guest login password 'guest'");
  const [unset, missing, powerless, working, damaged] = await Promise.all([
    asApi(),
    asApi(postgres.urlOf('missing')),
    asApi(postgres.url.replace(/aenv:.*@/, 'guest:guest@')),
    asApi(postgres.url),
    doctor(['--home', home]),
  ]);
  expect(unset.problems.database).toMatch(/^A fleet needs a database/);
  expect(missing.problems.database).toMatch(/"missing" does not exist.*check AENV_DATABASE_URL/);
  expect(powerless.problems.database).toContain('may not create tables');
  expect(working.ok.database).toBe(`postgres://127.0.0.1:${postgres.port}/postgres answers.`);
  expect(await postgres.query("select tablename from pg_tables where schemaname = 'public'")).toEqual([]);
  expect(damaged.problems.database).toContain('file is not a database');
});
