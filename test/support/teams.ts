import { expect } from 'vitest';

/**
 * Adds a team with one key, through a server's root key. `api` calls that server as the team, and `options` are the
 * SDK's. `change` is as for `PATCH /admin/teams/{team}`.
 */
export async function addTeam(server, name, change = {}) {
  const added = await server.api('POST', '/admin/teams', { name, ...change });
  expect(added).toMatchObject({ status: 201 });
  return { id: added.body.teamID, name, ...(await addKey(server, `${name}-key`, { team: name })) };
}

export async function addKey(server, name, options) {
  const { status, body } = await server.api('POST', '/keys', { name, ...options });
  expect(status).toBe(201);
  const { key } = body;
  return {
    key,
    keyName: name,
    api: (method, path, json, headers) => server.api(method, path, json, { 'x-api-key': key, ...headers }),
    options: { apiUrl: server.url, sandboxUrl: server.url, apiKey: key },
  };
}
