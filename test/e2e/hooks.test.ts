/**
 * An extension beside real machines.
 * @module-tag full
 */
import { Sandbox } from 'e2b';
import { execa } from 'execa';
import { afterAll, beforeAll, expect, test } from 'vitest';
import { startExtension } from '../support/extension.ts';
import { output, TestServer } from '../support/server.ts';

let server, extension;
beforeAll(async () => {
  extension = await startExtension();
  server = await TestServer.withBase({ AENV_CUSTOM_EXTENSION_URL: extension.url });
});
afterAll(async () => {
  await server?.destroy();
  extension?.stop();
});

const ipIn = async (namespace, ...args) => (await execa('nsenter', [`--net=${namespace}`, 'ip', ...args])).stdout;

test("a hook changes the machine's network before it runs, finds that at the stop, and adds to a boot", async () => {
  const [namespaces, atStop] = [new Map(), []];
  const onStart = async ({ sandboxInstanceId, networkNamespacePath }) => {
    namespaces.set(sandboxInstanceId, networkNamespacePath);
    await ipIn(networkNamespacePath, 'link', 'set', 'lo', 'alias', sandboxInstanceId);
    return [200, { extraBootArgs: 'from.hook=1' }];
  };
  Object.assign(extension.answers, {
    'start-resume': onStart,
    'start-fresh': onStart,
    async stop({ sandboxInstanceId }) {
      atStop.push((await ipIn(namespaces.get(sandboxInstanceId), 'link', 'show', 'lo')).includes(sandboxInstanceId));
    },
  });
  const sandbox = await Sandbox.create();
  const [{ sandboxInstanceId, hostInteractionIp }] = extension.callsFor(sandbox.sandboxId);
  expect(await ipIn(`/proc/${server.vmmOf(sandbox.sandboxId)}/ns/net`, 'link', 'show', 'lo')).toContain(
    sandboxInstanceId,
  );
  expect((await execa('ip', ['route', 'get', hostInteractionIp])).stdout).toContain('dev aenv');

  await sandbox.pause({ mode: 'filesystem' });
  await sandbox.connect({ requestTimeoutMs: 200_000 });
  expect(await output(sandbox, 'cat /proc/cmdline')).toContain('from.hook=1');
  await sandbox.kill();
  expect(atStop).toEqual([true, true]);
});
