// The requests that AgentENV's own CLI makes in its quick start.
import { Sandbox, Template } from 'e2b';
import { expect, test } from 'vitest';
import { rpcClient } from '../../support/e2b-services.ts';
import { eventually } from '../../support/server.ts';
import { SMALL } from './world.ts';

export function agentEnvCli(world) {
  async function get(path) {
    const headers = { 'X-API-Key': world.server.env.E2B_API_KEY, 'User-Agent': 'ureq/2.12.1' };
    const answer = await fetch(world.server.url + path, { headers });
    return { status: answer.status, body: await answer.json() };
  }

  /** One poll of `template watch`, which gives up unless the answer repeats both ids. */
  async function watch(name) {
    const { templateID } = (await get(`/templates/aliases/${name}`)).body;
    const { body } = await get(`/templates/${templateID}/builds/${templateID}/status`);
    expect(body).toMatchObject({ templateID, buildID: templateID });
    return body;
  }

  test(
    'it watches a first build, which to the SDK does not exist until it has succeeded',
    { tags: ['full'] },
    async () => {
      expect((await get('/templates/aliases/watched')).status).toBe(404);
      const { templateID, buildID } = (await world.api('POST', '/v3/templates', { name: 'watched', ...SMALL })).body;
      expect([(await watch('watched')).status, await Template.exists('watched')]).toEqual(['waiting', false]);
      await world.api('POST', `/v2/templates/${templateID}/builds/${buildID}`, { fromImage: 'busybox:1' });
      await eventually(async () => (await watch('watched')).status === 'ready', 100_000);
      expect(await Template.exists('watched')).toBe(true);
      expect((await watch('base')).status).toBe('ready');
    },
  );

  test('it is told why a first build failed', async () => {
    await (await world.submit('unwatchable', { fromImage: 'absent:1' })).ended();
    const reason = { message: expect.stringContaining('absent') };
    expect(await watch('unwatchable')).toMatchObject({ status: 'error', reason });
    expect(await Template.exists('unwatchable')).toBe(false);
  });

  test('it runs a command and finds its file in binary protobuf, routed by its own headers', async () => {
    const { sandboxID, envdAccessToken } = (await world.api('POST', '/sandboxes', { templateID: 'base' })).body;
    const headers = { 'x-agentenv-sandbox-id': sandboxID, 'x-agentenv-target-port': '49983' };
    const client = (service) => rpcClient(service, world.server.url, envdAccessToken ?? '');
    const process = { cmd: 'sh', args: ['-c', 'printf made | tee /tmp/made'] };
    const events = await Array.fromAsync(client('process.Process').start({ process, stdin: false }, { headers }));
    const [, output, end] = events.map(({ event }) => event.event.value);
    expect([Buffer.from(output.output.value).toString(), end.exitCode, end.exited]).toEqual(['made', 0, true]);
    expect((await client('filesystem.Filesystem').stat({ path: '/tmp/made' }, { headers })).entry.size).toBe(4n);
    await Sandbox.kill(sandboxID);
  });
}
