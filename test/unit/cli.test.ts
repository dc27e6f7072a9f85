import { readdir, readFile, stat, symlink as link, writeFile } from 'node:fs/promises';
import { join, relative } from 'node:path';
import { fileURLToPath } from 'node:url';
import { Readable } from 'node:stream';
import { execa } from 'execa';
import { describe, expect, test } from 'vitest';
import { findCredentials, readCredentials, storeCredentials } from '../../cli/client/credentials.ts';
import { extractTar, moveInto } from '../../cli/client/extract.ts';
import { onlyMatch } from '../../cli/client/ids.ts';
import { formatTable } from '../../cli/client/output.ts';
import { PACKAGE_ROOT } from '../../config/package-root.ts';
import { directory, fifo, file, hardLink, symlink, tar } from '../support/image-tar.ts';
import { folderWith } from '../support/setup.ts';

const AENV = join(import.meta.dirname, '../../bin/aenv.js');
const STORED = { url: 'http://127.0.0.1:1', apiKey: 'stored' };

describe('credentials', () => {
  test('a key with quotes is read back, and only its owner can read it', async () => {
    const path = join(await folderWith({ credentials: 'old' }), 'credentials');
    await storeCredentials(path, { ...STORED, apiKey: `a"b\\c'#` });
    expect((await readCredentials(path)).apiKey).toBe(`a"b\\c'#`);
    expect((await stat(path)).mode & 0o777).toBe(0o600);
  });

  test('a file written by hand is read, and a damaged one is named', async () => {
    const folder = await folderWith({
      good: `\uFEFF# mine\r\n  api_key='stored' # note\r\n\r\nurl = "127.0.0.1:1/"`,
      bad: 'url = "http://127.0.0.1:1"\napi_key: secret',
    });
    expect(await readCredentials(join(folder, 'good'))).toEqual(STORED);
    await expect(readCredentials(join(folder, 'bad'))).rejects.toThrow(/bad:2 is not .*aenv auth/);
  });

  test('the environment wins, and no key goes to another server than its own', async () => {
    const HOME = await folderWith();
    await storeCredentials(join(HOME, '.config/aenv/credentials'), STORED);
    const other = 'http://127.0.0.1:2';
    const find = (env) => findCredentials({ HOME, ...env });
    expect(await find({ E2B_API_KEY: 'hosted' })).toEqual(STORED);
    expect(await find({ AENV_API_KEY: 'given' })).toEqual({ ...STORED, apiKey: 'given' });
    expect(await find({ E2B_API_URL: other, E2B_API_KEY: 'sdk' })).toEqual({ url: other, apiKey: 'sdk' });
    expect(await find({ AENV_URL: `${STORED.url}/`, E2B_API_URL: other, E2B_API_KEY: 'sdk' })).toEqual(STORED);
    await expect(find({ AENV_URL: other })).rejects.toThrow(`There is no key for ${other}`);
  });
});

test('a table escapes control characters', () => {
  const rows = ['\x1b[2J\n\x9b\u202e', ''];
  expect(formatTable(rows, { TEXT: (row) => row, N: (row) => row.length })).toEqual([
    'TEXT                     N',
    '\\u001b[2J\\n\\u009b\\u202e  7',
    '-                        0',
  ]);
});

test('a prefix must pick one id', () => {
  expect([onlyMatch('ab', ['abc', 'axy']), onlyMatch('z', ['abc'])]).toEqual(['abc', undefined]);
  expect(() => onlyMatch('a', ['abc', 'axy'])).toThrow('"a" begins the ids abc, axy');
});

describe('a download', () => {
  async function download(folder, entries, force = false) {
    const [draft, skipped] = [join(await folderWith(), 'draft'), []];
    const made = await extractTar(Readable.from([tar([directory('.'), ...entries])]), draft, (name) =>
      skipped.push(name),
    );
    await moveInto(made, draft, join(folder, 'to'), force);
    return skipped;
  }

  test('is refused if an entry would leave its folder', async () => {
    const folder = await folderWith({ secret: 's' });
    for (const entries of [
      [file('../x')],
      [file(`${folder}/x`)],
      [symlink('out', folder), file('out/x')],
      [symlink('out', `${folder}/x`), file('out')],
      [hardLink('copy', `${folder}/secret`)],
    ]) {
      await expect(download(folder, entries, true)).rejects.toThrow(/The sandbox sent|EEXIST/);
    }
    expect(await readdir(folder)).toEqual(['secret']);
  });

  test('merges, changes nothing on a conflict, and replaces a local link instead of following it', async () => {
    const folder = await folderWith({ 'to/mine': 'm', 'to/both': 'old', 'elsewhere/kept': 'k' });
    await link('../elsewhere', join(folder, 'to/sub'));
    const entries = [
      file('new', '', { mode: 0o4755 }),
      file('both', 'new'),
      directory('sub'),
      file('sub/x'),
      fifo('pipe'),
    ];
    await expect(download(folder, entries)).rejects.toThrow('both exists; add --force');
    expect(await readdir(join(folder, 'to'))).toEqual(['both', 'mine', 'sub']);

    expect(await download(folder, entries, true)).toEqual(['pipe']);
    expect(await readdir(join(folder, 'to'))).toEqual(['both', 'mine', 'new', 'sub']);
    expect(await readFile(join(folder, 'to/both'), 'utf8')).toBe('new');
    expect(await readdir(join(folder, 'elsewhere'))).toEqual(['kept']);
    expect((await stat(join(folder, 'to/new'))).mode & 0o7777).toBe(0o755);
  });
});

describe('the program, with no server', () => {
  const env = { AENV_URL: STORED.url, AENV_API_KEY: STORED.apiKey };
  const aenv = (args, more) => execa(process.execPath, [AENV, ...args], { env: { ...env, ...more }, reject: false });

  test.each([
    ['ls', `${STORED.url} does not answer (ECONNREFUSED); check that the server is running`],
    ['lst', "unknown command 'lst' (Did you mean"],
    ['exec abc', "missing required argument 'command'; --help shows the usage."],
    ['timeout abc 1.5', 'Give a whole number from 0 up.'],
    ['start base --memory lots', 'whole number'],
    ['pull a --probe 80 --ready-cmd x', 'cannot be used with'],
    ['pull', 'Give either an image or --from-file'],
    ['rm', 'Give either ids or --metadata'],
    ['build /nowhere --name x', '/nowhere does not exist'],
  ])('`aenv %s` fails with one line', async (words, message) => {
    const { exitCode, stdout, stderr } = await aenv(words.split(' '));
    expect([exitCode, stdout, stderr.split('\n')]).toEqual([1, '', [expect.stringContaining(message)]]);
  });

  test('client commands load no server code', async () => {
    const folder = await folderWith();
    const client = join(import.meta.dirname, '../../cli/client');
    await writeFile(
      join(folder, 'trace.mjs'),
      `import { registerHooks } from 'node:module';
       registerHooks({ load: (url, context, next) => (console.error('loaded', url), next(url, context)) });`,
    );
    const loadedBy = async (...args) => {
      const { stderr } = await execa(process.execPath, ['--import', join(folder, 'trace.mjs'), ...args], {
        env,
        reject: false,
      });
      return [...stderr.matchAll(/^loaded (file:.*)$/gm)].map(([, url]) => relative(PACKAGE_ROOT, fileURLToPath(url)));
    };
    const server = /^(api|worker|workflows|activities|temporal|host)\/|@temporalio|@aws-sdk|express|pino/;

    const listing = await loadedBy(AENV, 'ls');
    expect(listing).toContain('cli/client/sandboxes.ts');
    expect(listing.filter((path) => server.test(path) || /dockerfile|execa|tar-stream/.test(path))).toEqual([]);

    const imports = (await readdir(client)).map((name) => `await import(${JSON.stringify(join(client, name))});`);
    const all = await loadedBy('--input-type=module', '--eval', imports.join(''));
    // Docker's config is read as the server reads it.
    expect(all.filter((path) => server.test(path)).sort()).toEqual(
      ['docker-config', 'endpoint', 'oci'].map((name) => `host/images/${name}.ts`),
    );
  });

  test('bash completes commands, options and their values', async () => {
    const script = `aenv() { "$0" "$AENV" "$@"; }; eval "$(aenv completion bash)"
      try() { COMP_WORDS=(aenv "$@"); COMP_CWORD=$#; _aenv; echo "\${COMPREPLY[*]}"; }
      try sn; try snap ''; try start --de; try ls --output ''`;
    const { stdout } = await execa('bash', ['-c', script, process.execPath], { env: { AENV }, lines: true });
    expect(stdout).toEqual(['snapshot', 'create list retry delete export help', '--detach', 'table json']);
  });
});
