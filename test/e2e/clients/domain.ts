import { join } from 'node:path';
import { expect, onTestFinished } from 'vitest';
import { AENV } from '../../support/server.ts';
import { addTeam } from '../../support/teams.ts';

export const JS_PROGRAM = join(import.meta.dirname, 'by-domain.ts');
export const PYTHON_PROGRAM = join(import.meta.dirname, 'by-domain.py');

/** Each runs an action of those programs with that key, and gives what it printed. */
export function clientsOf(user, key = user.env.E2B_API_KEY) {
  const options = { env: { E2B_API_KEY: key } };
  const python =
    (flavour) =>
    async (...args) =>
      (await user.python([PYTHON_PROGRAM, flavour, ...args], options)).stdout;
  return {
    js: async (...args) => (await user.node([JS_PROGRAM, ...args], options)).stdout,
    Sandbox: python('Sandbox'),
    AsyncSandbox: python('AsyncSandbox'),
    aenv: async (...args) => (await user.node([AENV, ...args], options)).stdout,
  };
}

/** Each team makes a sandbox with one SDK, and looks for the other's with both. */
export async function expectTeamsApart(user, server) {
  const teams = [await addTeam(server, 'red'), await addTeam(server, 'blue')];
  const [red, blue] = teams.map(({ key }) => clientsOf(user, key));
  const ids = await Promise.all([red.js('create'), blue.Sandbox('create')]);
  onTestFinished(() => Promise.all(teams.map(({ api }, at) => api('DELETE', `/sandboxes/${ids[at]}`))));
  const [reds, blues] = ids;
  for (const [forRed, forBlue] of [
    [red.js, blue.js],
    [red.Sandbox, blue.AsyncSandbox],
  ]) {
    expect(await Promise.all([forRed('share', reds, blues), forBlue('share', blues, reds)])).toEqual(['done', 'done']);
  }
  for (const [at, { aenv }] of [red, blue].entries()) {
    const listed = await aenv('list');
    expect(ids.filter((id) => listed.includes(id))).toEqual([ids[at]]);
  }
}
