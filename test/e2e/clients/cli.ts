import { writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { expect, test } from 'vitest';
import { eventually } from '../../support/server.ts';
import { ROOT } from './world.ts';

const E2B = join(ROOT, 'node_modules/@e2b/cli/dist/index.js');

export function cli(world) {
  const env = { NO_UPDATE_NOTIFIER: '1' };
  const run = (line, options) => world.node([E2B, ...line.split(' ')], { env, ...options });
  const e2b = async (line) => (await run(line)).stdout;
  const json = async (line) => JSON.parse(await e2b(`${line} --format json`));

  test('it builds a template, runs, pauses and snapshots a sandbox of it, and removes both', async () => {
    writeFileSync(join(world.home, 'note'), 'built');
    writeFileSync(join(world.home, 'Dockerfile'), 'FROM busybox:1\nCOPY note /note\n');
    await e2b('template create from-cli --cpu-count 1 --memory-mb 256');
    const ours = async () => (await json('template list')).filter(({ aliases }) => aliases.includes('from-cli'));
    expect(await ours()).toMatchObject([{ cpuCount: 1, memoryMB: 256 }]);

    const id = await e2b('sandbox create from-cli --detach');
    await e2b(`sandbox pause ${id}`);
    expect(await json('sandbox list --state paused')).toMatchObject([{ sandboxId: id, name: 'from-cli' }]);
    await e2b(`sandbox resume ${id}`);
    const cat = await run(`sandbox exec ${id} cat /note - /missing`, { input: ' and piped', reject: false });
    expect(cat).toMatchObject({ stdout: 'built and piped', stderr: expect.stringContaining('/missing'), exitCode: 1 });
    expect(await json(`sandbox info ${id}`)).toMatchObject({ sandboxId: id, state: 'running' });
    expect(await e2b(`sandbox logs ${id}`)).toContain('Resume');
    expect(await eventually(() => e2b(`sandbox metrics ${id} --format json`))).toContain('memTotal');
    expect(await e2b(`sandbox snapshot create ${id} --name saved`)).toContain('saved');

    expect(await e2b(`sandbox kill ${id}`)).toContain('has been killed');
    await e2b('template delete from-cli --yes');
    expect((await world.server.api('GET', '/templates/aliases/from-cli')).status).toBe(404);
  });
}
