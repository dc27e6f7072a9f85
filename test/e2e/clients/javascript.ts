import { Sandbox } from '@e2b/code-interpreter';
import { afterAll, beforeAll, expect, test } from 'vitest';
import { OPTIONS, SLOW } from './interpreter.ts';

const TICK = 'new Promise((resolve) => setTimeout(resolve, 1))';

/** Each prints, and would never end. */
const ENDLESS = {
  'a loop': 'for (console.log(); ; ) turns++',
  'a loop that prints': 'for (;;) console.log(turns++)',
  'a loop after an await': `await ${TICK}; for (console.log(); ; ) turns++`,
  'a loop in a callback': 'await new Promise(() => setTimeout(() => { for (console.log(); ; ) turns++ }))',
  'a loop of awaits': `for (console.log(); ; turns++) try { await ${TICK} } catch {}`,
  'a for await': `for await (const _ of (async function* () { for (console.log(); ; ) yield ${TICK} })()) turns++`,
  'a program': 'require("child_process").execSync("echo; sleep 9999", { stdio: "inherit" })',
};

export function javascript() {
  let sandbox;
  const run = (code, options) =>
    sandbox.runCode(code, { ...SLOW, ...(options?.context ? {} : { language: 'js' }), ...options });
  const textOf = async (code, options) => {
    const { text, error } = await run(code, options);
    expect(error).toBeUndefined();
    return text;
  };

  beforeAll(async () => {
    sandbox = await Sandbox.create({ ...OPTIONS, envs: { A: 'sandbox' } });
  });
  afterAll(() => sandbox?.kill());

  test('code keeps its state, and gives output and a result', async () => {
    const first = await run('const x = 20; console.log("ü".repeat(70_000)); console.error("no"); "\'a\\n😀\'"');
    expect(first).toMatchObject({ text: "'a\n😀'", executionCount: 1, error: undefined });
    expect([first.logs.stdout.join(''), first.logs.stderr.join('')]).toEqual([`${'ü'.repeat(70_000)}\n`, 'no\n']);

    expect((await run('const y = await Promise.resolve(x + 1); function twice(n) { return 2 * n }')).results).toEqual(
      [],
    );
    expect(await run('twice(y)')).toMatchObject({ text: '42', executionCount: 3 });
    expect(await textOf(`const x = 1n; (async () => { await ${TICK}; return x })()`)).toBe('1n');
    expect((await run('({ a: [1, NaN] })')).results).toMatchObject([
      { text: '{ a: [ 1, NaN ] }', json: { a: [1, null] }, isMainResult: true },
    ]);
    expect(await textOf('const ring = []; ring.push(ring); ring')).toContain('Circular');
  });

  test('an error has its name and line, and one in a callback does not end the kernel', async () => {
    expect((await run('import {\n  join } from "path"\nawait 1; null.field')).error).toMatchObject({
      name: 'TypeError',
      value: expect.stringContaining('field'),
      traceback: expect.stringMatching(/at cell:3:\d+$/),
    });
    expect((await run('await Promise.reject("plain")')).error).toMatchObject({ name: 'Error', value: 'plain' });
    for (const code of ['1 +', 'await +', 'import { nothing } from "fs"']) {
      expect((await run(code)).error.name).toBe('SyntaxError');
    }
    const late = await run(`Promise.reject(new Error("lost")); await ${TICK}; typeof join`);
    expect([late.text, late.logs.stderr.join('')]).toEqual(['function', expect.stringContaining('Error: lost')]);
  });

  test("modules load from the context's folder, by import and by require", async () => {
    await sandbox.files.write([
      { path: 'mine.mjs', data: 'export default 2; export const three = 3' },
      { path: 'node_modules/theirs/index.js', data: 'exports.five = 5' },
    ]);
    await textOf('import two, { three as drei } from "./mine.mjs"; import * as theirs from "theirs"; import "os"');
    const all = '[two, drei, theirs.five, require("theirs").five, (await import("./mine.mjs")).three, "import(x)"]';
    expect((await run(all)).results[0].json).toEqual([2, 3, 5, 5, 3, 'import(x)']);
  });

  test("code sees the sandbox's variables, and a run's own only in that run", async () => {
    const read = '`${process.env.A} ${process.env.B} ${process.cwd()}`';
    expect(await textOf(read, { envs: { A: 'run', B: `'"😀` } })).toBe(`run '"😀 /home/user`);
    expect(await textOf(read)).toBe('sandbox undefined /home/user');
  });

  test.for(Object.entries(ENDLESS))('%s stops when its client leaves, and the state is kept', async ([, code]) => {
    await textOf('let turns = 0');
    const leave = new AbortController();
    const answer = await fetch(`${process.env.E2B_SANDBOX_URL}/execute`, {
      method: 'POST',
      headers: {
        'e2b-sandbox-id': sandbox.sandboxId,
        'e2b-sandbox-port': '49999',
        'x-access-token': sandbox.envdAccessToken,
      },
      body: JSON.stringify({ code, language: 'js' }),
      signal: leave.signal,
    });
    const lines = answer.body.pipeThrough(new TextDecoderStream()).getReader();
    for (let text = ''; !text.includes('"stdout"');) text += (await lines.read()).value;
    leave.abort();

    const after = await run(`let seen = turns; for (const _ of [1, 2, 3]) await ${TICK}; console.log(turns - seen)`);
    expect([after.error, after.logs.stdout.join('')]).toEqual([undefined, '0\n']);
  });

  test('contexts are separate, and get a new kernel after a restart or an exit', async () => {
    const context = await sandbox.createCodeContext({ language: 'js', cwd: '/tmp' });
    expect(context).toMatchObject({ language: 'javascript', cwd: '/tmp' });
    await textOf('let outside = 1');
    expect(await textOf('let inside = 1; `${process.cwd()} ${typeof outside}`', { context })).toBe('/tmp undefined');
    await sandbox.restartCodeContext(context);
    expect((await run('inside', { context })).error.name).toBe('ReferenceError');

    const exit = await run('console.log("last"); process.exit(1)', { context });
    expect([exit.error.name, exit.logs.stdout]).toEqual(['KernelEnded', ['last\n']]);
    expect(await textOf('process.env.A', { context })).toBe('sandbox');
    await sandbox.removeCodeContext(context);
  });

  test('state follows a pause', async () => {
    await textOf('let kept = "in memory"');
    await sandbox.pause();
    await sandbox.connect({ timeoutMs: OPTIONS.timeoutMs });
    expect(await textOf('kept')).toBe('in memory');
  });
}
