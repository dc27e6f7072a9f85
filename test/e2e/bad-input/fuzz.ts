import { Sandbox, Volume } from 'e2b';
import * as fc from 'fast-check';
import { expect, test } from 'vitest';
import { randomId } from '../../../domain/ids.ts';
import { SEED } from '../../support/hostile.ts';
import { sized } from '../../support/size.ts';
import { requestsFor } from './requests.ts';

const REQUESTS_PER_ROUTE = sized(25, 400);
const HANG_MS = 60_000;

export function fuzzTests(world) {
  async function ask(method, { url, headers, body }, token) {
    const answer = await fetch(world.server.url + url, {
      method,
      headers: { ...headers, 'x-api-key': world.server.env.E2B_API_KEY, authorization: `Bearer ${token}` },
      body,
      signal: AbortSignal.timeout(HANG_MS),
    });
    return { status: answer.status, text: await answer.text() };
  }

  /** Things of each kind for requests to name. The last route may have deleted them. */
  async function furnish(subject) {
    const api = (...call) => world.server.api(...call);
    for (const { sandboxId } of await Sandbox.list().nextItems()) {
      if (![world.bystander.sandboxId, subject.id].includes(sandboxId)) await Sandbox.kill(sandboxId);
    }
    if ((await api('POST', `/sandboxes/${subject.id}/connect`, { timeout: 3600 })).status === 404) {
      subject.id = (await Sandbox.create({ timeoutMs: 3_600_000 })).sandboxId;
    }
    if ((await api('GET', '/snapshots/saved')).status === 404)
      await Sandbox.createSnapshot(subject.id, { name: 'saved' });
    const { templateID, buildID } = (await api('POST', '/v3/templates', { name: 'unbuilt' })).body;
    const [{ teamID }] = (await api('GET', '/teams')).body;
    return [subject.id, subject.id, 'saved', 'saved:default', templateID, buildID, teamID, '0'.repeat(64)];
  }

  /** With the id of `default`, those routes would rightly kill the bystander, or limit every later request. */
  async function spareTeam() {
    const { teamID, name } = (await world.server.api('POST', '/admin/teams', { name: randomId() })).body;
    return [teamID, name];
  }

  /** With a few things in it. */
  async function spareVolume() {
    const volume = await Volume.create(randomId());
    await volume.writeFile('/folder/file', 'text', { force: true });
    return volume;
  }

  test(
    'no request that is made from the OpenAPI document gets a 5xx or hangs',
    { tags: ['full'], timeout: sized(240_000, 1_800_000) },
    async () => {
      const [subject, failures, statuses] = [{ id: 'none' }, [], {}];
      for (const route of world.routes) {
        const volume = route.path.startsWith('/volume') ? await spareVolume() : undefined;
        const known = volume
          ? [volume.volumeId, volume.name, '/', '/folder', '/folder/file', '/folder/file/below', '/new']
          : await (route.path.startsWith('/admin/teams/') ? spareTeam() : furnish(subject));
        // A token opens one volume, so any other id would never get past it.
        const isContent = route.path.startsWith('/volumecontent/');
        const path = isContent ? route.path.replace('{id}', volume.volumeId) : route.path;
        const requests = requestsFor({ ...route, path }, world.components, known);
        for (const request of await fc.sample(requests, { seed: SEED, numRuns: REQUESTS_PER_ROUTE })) {
          const { status, text } = await ask(route.method, request, volume?.token).catch((error) => ({
            status: 599,
            text: error.message,
          }));
          statuses[status] = (statuses[status] ?? 0) + 1;
          const code = isContent ? '"[a-z_]+"' : status;
          const isExplained = status < 400 || new RegExp(`^\\{"code":${code},"message":"`).test(text);
          if (status >= 500 || !isExplained) {
            failures.push(
              `${route.method} ${request.url.slice(0, 200)} ${request.body?.slice(0, 400)}: ${status} ${text}`,
            );
          }
        }
      }
      expect(failures).toEqual([]);
      console.log(`${world.routes.length} routes answered ${JSON.stringify(statuses)}`);
      expect(statuses[201]).toBeGreaterThan(10);
    },
  );
}
