// Which tests `npm test` runs, and which `npm run test:full` adds. vitest.config.ts explains the tags.
import { glob } from 'node:fs/promises';
import { root } from '../bin/lib/launch.js';
import { type Check, vitest } from './checks.ts';
import { EXTRA_TAGS, USUAL_TAGS } from './tally.ts';

/** Files that only `npm run test:full` runs. */
const FULL_ONLY = [
  /^test\/e2e\/(bad-input|chaos|docker|init|install|interpreter|modules|overload|recovery|upgrade)\./,
  /^test\/integration\/(blocks-hangs|embedded-temporal|images\/resize|install-scripts|setup)[./]/,
  /^test\/simulation\/(details|full-host)\./,
];
const isFullOnly = (file: string): boolean => FULL_ONLY.some((pattern) => pattern.test(file));

/** These start first, so that no long suite runs alone at the end. */
const LONGEST = ['e2e/templates', 'integration/machine', 'e2e/clients', 'e2e/fleet', 'integration/envd', 'e2e/cli'];

/** Unit tests are one suite, and so are integration tests that begin with one word. Any other file has servers of its own. */
function suiteOf(file: string): string {
  const [, project = '', name = ''] = /^test\/(\w+)\/([\w-]+)/.exec(file) ?? [];
  if (project === 'unit') return project;
  return `${project}/${project === 'integration' ? name.replace(/-.*/, '') : name}`;
}

const rankOf = (suite: string): number => (LONGEST.includes(suite) ? LONGEST.indexOf(suite) : LONGEST.length);

async function testFiles(): Promise<string[]> {
  const files = [];
  for await (const file of glob('test/{e2e,integration,simulation,unit}/**/*.test.ts', { cwd: root })) files.push(file);
  return files.sort();
}

/** Each runs in a network namespace of its own. */
function suitesOf(files: string[], flags: string[], env: Record<string, string>): Check[] {
  // A pipe keeps two runs from drawing over each other on a terminal.
  const options = { isolated: true, env, onOutput: (text: string): void => void process.stdout.write(text) };
  return [...Map.groupBy(files, suiteOf)]
    .sort(([a], [b]) => rankOf(a) - rankOf(b))
    .map(([name, ofSuite]) => vitest([...ofSuite, ...flags], options, name));
}

export async function usualSuites(): Promise<Check[]> {
  const files = (await testFiles()).filter((file) => !isFullOnly(file));
  return suitesOf(files, [`--tags-filter=${USUAL_TAGS}`], {});
}

const FULL_SIZE = { AENV_TEST_FULL: '1' };

export const allSuites = async (): Promise<Check[]> => suitesOf(await testFiles(), [], FULL_SIZE);

/** What `allSuites` has and `usualSuites` lacks. */
export async function extraSuites(): Promise<Check[]> {
  const { whole = [], tagged = [] } = Object.groupBy(await testFiles(), (file) =>
    isFullOnly(file) ? 'whole' : 'tagged',
  );
  return [...suitesOf(whole, [], FULL_SIZE), ...suitesOf(tagged, [`--tags-filter=${EXTRA_TAGS}`], FULL_SIZE)];
}
