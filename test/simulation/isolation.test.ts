// Every route of the OpenAPI document, tried with another team's ids and names in each place that takes a text.
import { afterAll, beforeAll, describe, expect, test } from 'vitest';
import { DEFAULT_TEAM_ID } from '../../domain/teams.ts';
import { addKey, addTeam } from '../support/teams.ts';
import { simulatedServer } from './harness/index.ts';
import { freshName, KIND_OF_PATH, KINDS, RECEIVER, viewsOf } from './isolation/belongings.ts';
import { operationsOf } from './isolation/requests.ts';

const FOR_ROOT = /^\/(admin|keys|nodes)\b/;

/** The forms of hashes, ids and names. */
const FORMS =
  /[0-9a-f]{64}|[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}|name-[a-z0-9]{12}|(?<![a-z0-9])[a-z0-9]{20}(?![a-z0-9])|default|defaul0/g;

/** A text that names nothing. Only the last character of its last id or name differs, so it parses and sorts alike. */
function twinOf(text) {
  const [{ index, 0: part }] = [...text.replace(/:default$/, '').matchAll(FORMS)].slice(-1);
  const at = index + part.length - 1;
  return text.slice(0, at) + (text[at] === '0' ? '1' : '0') + text.slice(at + 1);
}

/** Without what differs between any two calls. */
const comparable = ({ status, body }) =>
  `${status} ${JSON.stringify(body ?? null)
    .replace(FORMS, '*')
    .replace(/\d+(\.\d+)?(e-\d+)?/g, '0')}`;

let server, operations;
beforeAll(async () => {
  server = await simulatedServer({
    AENV_WEBHOOK_ALLOWED_RANGES: `${RECEIVER}/32`,
    AENV_REGISTRY_MIRROR: `${RECEIVER}:1`,
    AENV_MAX_GUEST_MEMORY: '512GiB',
  });
  operations = operationsOf((await server.api('GET', '/openapi.json')).body);
});
afterAll(() => server?.destroy());

const OWNERS = {
  'an added team': () => addTeam(server, freshName()),
  default: async () => ({ id: DEFAULT_TEAM_ID, name: 'default', ...(await addKey(server, 'of-default')) }),
};

describe.for(Object.keys(OWNERS))('what %s owns', (kindOfOwner) => {
  const tags = kindOfOwner === 'default' ? ['full'] : [];
  let owner;
  const things = {};
  const kindOf = ({ path }) => KIND_OF_PATH.find(([pattern]) => pattern.test(path))?.[1];

  test('is reached by its owner through every route that reads it', { tags }, async () => {
    owner = await OWNERS[kindOfOwner]();
    for (const [kind, make] of Object.entries(KINDS)) things[kind] = await make(owner, server);
    const ofOne = operations.filter(({ path }) => path.includes('{') && !FOR_ROOT.test(path));
    expect(ofOne.filter((operation) => !kindOf(operation)).map(({ name }) => name)).toEqual([]);
    for (const operation of ofOne.filter(({ method }) => method === 'GET')) {
      const thing = things[kindOf(operation)];
      const [, path] = operation.request(operation.path.includes('aliases') ? { name: thing.name } : thing);
      const { status } = await fetch(server.url + path, { headers: { 'x-api-key': owner.key } });
      // A simulated disk has no file system to look into, but the call gets that far.
      expect(
        /^\/sandboxes\/.*(diff|files)|archive/.test(path) ? [409, 500, 503] : [200, 201],
        operation.name,
      ).toContain(status);
    }
  });

  test('looks to another team like what does not exist, and stays as it was', { tags, timeout: 900_000 }, async () => {
    const before = await viewsOf(owner, things);
    const texts = Object.values(things).flatMap(Object.values);
    const telling = texts.filter((text) => text !== 'default' && text !== DEFAULT_TEAM_ID);
    const faults = [];

    async function tryOut(operation) {
      // A new team each time, since what an earlier call made under one of these names would hide the owner's.
      const stranger = await addTeam(server, freshName());
      const { slots, name } = operation;
      const statuses = new Set();
      async function ask(request, text = '') {
        const answer = await stranger.api(...request);
        const told = telling.filter(
          (each) =>
            JSON.stringify(answer.body ?? '').includes(each) &&
            !JSON.stringify(request).includes(encodeURIComponent(each)) &&
            !text.includes(each),
        );
        if (told.length > 0) faults.push(`${request.slice(0, 2).join(' ')} tells of ${told}`);
        statuses.add(answer.status);
        // It would soon have as many webhooks as a team may.
        if (answer.status === 201 && answer.body.id)
          await stranger.api('DELETE', `${operation.path}/${answer.body.id}`);
        return answer;
      }
      async function compare(requestWith, text) {
        const real = comparable(await ask(requestWith(text), text));
        const absent = comparable(await ask(requestWith(twinOf(text)), text));
        if (real !== absent) faults.push(`${JSON.stringify(requestWith(text))} gives ${real}, and not ${absent}`);
      }

      const kind = kindOf(operation);
      const [first] = slots;
      if (!kind) await ask(operation.request({}));
      // Its own thing in the path, so that the owner's in another place is not refused for the path's sake.
      const own = kind && slots.length > 1 ? await KINDS[kind](stranger) : {};
      for (const slot of slots) {
        const isFirstInPath = kind && slot === first;
        // `default` is also every template's own tag.
        for (const text of kind === 'template' ? telling : texts)
          await compare((each) => operation.request(isFirstInPath ? things[kind] : own, slot, each), text);
      }
      if (slots.length > 0 && [...statuses].every((status) => status === 400 || status === 403))
        faults.push(`${name} was never reached`);
      await server.api('POST', `/admin/teams/${stranger.id}/sandboxes/kill`);
    }

    for (const operation of operations.filter(({ path }) => !FOR_ROOT.test(path))) await tryOut(operation);
    expect(faults).toEqual([]);
    expect(await viewsOf(owner, things)).toEqual(before);
  });
});

test("no team's key administers or acts for another team, and a read-only key changes nothing", async () => {
  const team = await addTeam(server, freshName());
  const keys = {
    own: team,
    ofDefault: await addKey(server, 'plain'),
    reader: await addKey(server, 'reader', { team: team.name, readOnly: true }),
  };
  const admitted = [];
  for (const operation of operations) {
    const refused = FOR_ROOT.test(operation.path) ? Object.keys(keys) : operation.method === 'GET' ? [] : ['reader'];
    const request = operation.request({ id: team.name });
    for (const name of refused)
      if ((await keys[name].api(...request)).status !== 403) admitted.push(`${name}: ${operation.name}`);
    if ((await team.api(request[0], request[1], request[2], { 'x-team-id': 'default' })).status !== 403)
      admitted.push(`as default: ${operation.name}`);
  }
  expect(admitted).toEqual([]);
  expect((await team.api('GET', '/v2/sandboxes?allTeams=true')).status).toBe(403);
});

test('no token or key of another team opens a volume, and each is told what it is told of one that does not exist', async () => {
  const [owner, stranger] = [await addTeam(server, freshName()), await addTeam(server, freshName())];
  const [theirs, own] = [await KINDS.volume(owner), await KINDS.volume(stranger)];
  const [real, { token }] = [
    await owner.api('GET', `/volumes/${theirs.id}`),
    (await stranger.api('GET', `/volumes/${own.id}`)).body,
  ];
  const { paths } = (await server.api('GET', '/openapi.json')).body;
  const routes = Object.keys(paths)
    .filter((path) => path.startsWith('/volumecontent/'))
    .flatMap((path) => Object.keys(paths[path]).map((method) => [method.toUpperCase(), path]));
  expect(routes).toHaveLength(7);
  for (const [method, path] of routes) {
    for (const secret of [
      token,
      token.replace(stranger.id, owner.id).replace(own.id, theirs.id),
      stranger.key,
      owner.key,
    ]) {
      const ask = (id) =>
        stranger.api(method, `${path.replace('{id}', id)}?path=/file&force=true`, undefined, {
          authorization: `Bearer ${secret}`,
        });
      const [present, absent] = [await ask(theirs.id), await ask(twinOf(theirs.id))];
      expect([present.status, present.body]).toEqual([401, absent.body]);
    }
  }
  expect((await owner.api('GET', `/volumes/${theirs.id}`)).body).toEqual(real.body);
});
