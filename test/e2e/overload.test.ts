// A real host whose disk fills up or whose files go. test/simulation/full-host.test.ts has the other limits.
import { execFileSync } from 'node:child_process';
import { globSync, readFileSync, rmSync, symlinkSync } from 'node:fs';
import { join } from 'node:path';
import { Sandbox } from 'e2b';
import { afterAll, afterEach, beforeAll, expect, onTestFinished, test, vi } from 'vitest';
import { MIB } from '../../domain/manifest.ts';
import { diskSpace } from '../../store/disk-space.ts';
import { eventually, output, TestServer } from '../support/server.ts';
import { SmallDisk } from '../support/small-disk.ts';
import { setupOptions } from '../support/toolchain.ts';

let disk;
let server;
let cacheLink;
beforeAll(async () => {
  disk = new SmallDisk();
  cacheLink = join(disk.path, 'cache');
  symlinkSync(setupOptions.cacheDir, cacheLink);
  vi.stubEnv('TMPDIR', disk.path);
  server = await TestServer.start({
    AENV_MAX_SANDBOXES: 3,
    AENV_POOL_MEMORY: '1GiB',
    AENV_CACHE_DIR: cacheLink,
  }).finally(() => vi.unstubAllEnvs());
  // The upload of `base` must not be what fills the disk.
  await eventually(() => globSync(join(server.home, 'store/snapshots/*/*.json')).length > 0, 200_000);
});
afterEach(async () => {
  disk.release();
  for (const { sandboxId } of await listed()) await Sandbox.kill(sandboxId);
});
afterAll(async () => {
  await server?.destroy();
  disk?.remove();
});

const listed = () => Sandbox.list().nextItems();
const create = () => server.api('POST', '/v2/sandboxes', { templateID: 'base' });
/** How many writes the block daemon has logged as waiting for room. */
const heldWrites = () =>
  readFileSync(join(server.home, 'host/blockd/blockd.log'), 'utf8').match(/disk is full|No space/g)?.length ?? 0;
const health = () => server.api('GET', '/health');

test('a guest that fills the disk stops no list, deadline or kill, and its kill frees the space', async () => {
  const [hog, expiring] = [await Sandbox.create(), await Sandbox.create()];
  const { reserveBytes } = diskSpace(disk.path);
  disk.leave(1.5 * reserveBytes + 64 * MIB);
  await hog.commands.run('dd if=/dev/zero of=big bs=4M count=1024 oflag=direct', { background: true, timeoutMs: 0 });
  await eventually(() => heldWrites() > 0);

  expect(disk.freeBytes).toBeGreaterThan(0.9 * reserveBytes);
  expect(await health()).toMatchObject({ status: 503, body: { message: expect.stringContaining('disk is full') } });
  expect((await server.node()).problem).toContain('disk is full');
  expect(await create()).toMatchObject({ status: 429, body: { message: expect.stringContaining('disk is full') } });
  expect(await listed()).toHaveLength(2);
  await expiring.setTimeout(1000);
  expect(await server.workflow(expiring.sandboxId).result()).toEqual({ reason: 'timeout' });

  await hog.kill();
  await expect.poll(async () => (await health()).status).toBe(204);
  expect(await output(await Sandbox.create(), 'echo again')).toBe('again');
});

const SERVERS = ['a restarted', 'the same'];

test.for(SERVERS)('a pause that held writes delay is refused, and with room %s server goes on', async (which) => {
  const hog = await Sandbox.create();
  const { reserveBytes } = diskSpace(disk.path);
  disk.leave(reserveBytes + 16 * MIB);
  const heldBefore = heldWrites();
  const writing = await hog.commands.run('dd if=/dev/zero of=big bs=4M count=16 oflag=direct', {
    background: true,
    timeoutMs: 0,
  });
  await eventually(() => heldWrites() > heldBefore);
  // What earlier sandboxes left may be deleted at any time, and must not make room for the writes.
  const margin = join(disk.path, 'margin');
  onTestFinished(() => rmSync(margin, { force: true }));
  execFileSync('fallocate', [`--length=${Math.floor(0.75 * reserveBytes)}`, margin]);

  const pause = () => server.api('POST', `/sandboxes/${hog.sandboxId}/pause`);
  const refusal = { status: 429, body: { message: expect.stringContaining('disk is full') } };
  expect([await pause(), await pause()]).toMatchObject([refusal, refusal]);
  await hog.setTimeout(600_000);
  await writing.disconnect();

  if (which === 'a restarted') {
    await server.stop('SIGKILL');
    // A full host is not healthy, which is what `start` would wait for.
    server.spawn('serve');
    await expect.poll(() => pause().catch(String), { timeout: 60_000 }).toMatchObject(refusal);
  }

  disk.release();
  await expect.poll(() => output(hog, 'stat -c %s big').catch(String)).toBe(String(64 * MIB));
  expect((await pause()).status).toBe(204);
  expect(await output(await hog.connect(), 'stat -c %s big')).toBe(String(64 * MIB));
});

test('with the cache folder gone, a create and the health check say so', async () => {
  rmSync(cacheLink);
  onTestFinished(() => symlinkSync(setupOptions.cacheDir, cacheLink));
  const refusal = { status: 503, body: { message: expect.stringContaining('AENV_CACHE_DIR') } };
  expect([await create(), await health()]).toMatchObject([refusal, refusal]);
});
