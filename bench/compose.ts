// What a running stack adds to a create.
import { mkdir, mkdtemp, rm, writeFile } from 'node:fs/promises';
import { tmpdir } from 'node:os';
import { dirname, join } from 'node:path';
import { Sandbox } from 'e2b';
import { execa } from 'execa';
import { startRegistry } from '../test/support/registry.ts';
import { AENV } from '../test/support/server.ts';
import { pushStackImages, STACK_FILES } from '../test/support/stack.ts';
import { NO_POOL, Rig } from './rig.ts';
import { interleave } from './timing.ts';

async function buildStack(server) {
  const project = await mkdtemp(join(tmpdir(), 'aenv-stack-'));
  const aenv = (...args) => execa(process.execPath, [AENV, ...args], { env: server.env });
  try {
    for (const [path, text] of Object.entries(STACK_FILES)) {
      await mkdir(dirname(join(project, path)), { recursive: true });
      await writeFile(join(project, path), text, { mode: 0o755 });
    }
    await aenv('docker');
    await aenv('build', '--compose', project, '--name', 'stack');
  } finally {
    await rm(project, { recursive: true });
  }
}

/** Untimed, and so that a stack that does not work gives no figure. */
async function checkServes(server) {
  const sandbox = await Sandbox.create('stack');
  const headers = { 'e2b-sandbox-id': sandbox.sandboxId, 'e2b-sandbox-port': '8080' };
  const answer = await (await fetch(`${server.url}/cgi-bin/count`, { headers })).text();
  if (answer !== '41') throw new Error(`the stack answered ${answer}`);
  await sandbox.kill();
}

const create = (template) => async (time) => (await time(() => Sandbox.create(template))).kill();

export const COMPOSE_ROW = {
  name: 'compose',
  atMost: 1.5,
  ownServers: true,
  async run(_rig, rounds = 20) {
    const registry = await startRegistry();
    let rig;
    try {
      await pushStackImages(registry);
      rig = await Rig.start({ ...NO_POOL, AENV_REGISTRY_MIRROR: registry.host });
      await buildStack(rig.server);
      await checkServes(rig.server);
      await rig.settled();
      return await interleave({ rounds }, create('stack'), create('base'));
    } finally {
      await rig?.stop();
      await registry.stop();
    }
  },
};
