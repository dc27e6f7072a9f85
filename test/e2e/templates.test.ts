/**
 * One server and one registry serve all of these, so they are parts of one file. Later tests build on earlier ones.
 * @module-tag again
 */
import { afterAll, beforeAll, describe } from 'vitest';
import { agentEnvCli } from './templates/agentenv.ts';
import { boots } from './templates/boots.ts';
import { dockerBuilds } from './templates/docker.ts';
import { dockerfiles } from './templates/dockerfiles.ts';
import { images } from './templates/images.ts';
import { requests } from './templates/requests.ts';
import { restarts } from './templates/restarts.ts';
import { sdkBuilds } from './templates/sdk.ts';
import { teams } from './templates/teams.ts';
import { World } from './templates/world.ts';

const world = new World();
beforeAll(() => world.start());
afterAll(() => world.stop());

describe('SDK builds:', () => sdkBuilds(world));
describe('requests:', () => requests(world));
describe('Docker builds:', () => dockerBuilds(world));
describe('Dockerfiles:', { tags: ['full'] }, () => dockerfiles(world));
describe('images:', () => images(world));
describe('boots:', () => boots(world));
describe("AgentENV's CLI:", () => agentEnvCli(world));
describe('teams:', { tags: ['full'] }, () => teams(world));
describe('restarts:', { tags: ['full'] }, () => restarts(world));
