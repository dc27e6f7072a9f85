import { existsSync, rmSync } from 'node:fs';
import { join } from 'node:path';
import { Sandbox } from 'e2b';
import { expect, onTestFinished, test } from 'vitest';
import { output, TestServer } from '../support/server.ts';
import { toolchain } from '../support/toolchain.ts';

const HOUR = { timeoutMs: 3_600_000 };
const ADD_A_DEVICE = 'ip link add d0 type dummy && echo added';

test("a snapshot loads its kernel's modules from the store, on a host that does not have them", async () => {
  const server = await TestServer.withBase();
  onTestFinished(() => server.destroy());
  const sandbox = await Sandbox.create(HOUR);
  await sandbox.pause();
  await server.stop();

  const file = join(server.home, 'host/layers', (await toolchain()).modules.layerId);
  rmSync(file);
  server.launch = { program: join(import.meta.dirname, '../support/aenv-without-modules.ts') };
  await server.start();
  await sandbox.connect(HOUR);
  expect(await output(sandbox, ADD_A_DEVICE, { user: 'root' })).toBe('added');
  expect(existsSync(file)).toBe(false);

  // A boot gets the host's kernel, and only what comes with that.
  expect((await server.api('POST', `/sandboxes/${sandbox.sandboxId}/pause`, { memory: false })).status).toBe(204);
  await sandbox.connect(HOUR);
  await sandbox.pause();
  await sandbox.connect(HOUR);
  await expect(output(sandbox, ADD_A_DEVICE, { user: 'root' })).rejects.toMatchObject({
    stderr: expect.stringContaining('Unknown device type'),
  });
});
