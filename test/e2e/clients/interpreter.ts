import { join } from 'node:path';
import { NotFoundError, Sandbox, TimeoutError } from '@e2b/code-interpreter';
import { afterAll, beforeAll, expect, test } from 'vitest';
import { PYTHON_FLAVOURS } from './world.ts';

export const SLOW = { timeoutMs: 240_000 };
export const OPTIONS = { timeoutMs: 3_600_000, requestTimeoutMs: 240_000 };
const DRAW = 'import random, numpy; [random.random(), numpy.random.rand()]';

const CHARTS = `
import datetime, matplotlib.pyplot as plt
figure, (line, dots, bars, pie, boxes) = plt.subplots(1, 5)
figure.suptitle('All')
line.plot([datetime.date(2020, 1, 1), datetime.date(2020, 1, 6)], [1, float('nan')], label='a')
line.set(title='Line', ylabel='Speed (m/s)')
dots.scatter([1, 2], ['x', 'y'])
bars.barh(['p', 'q'], [3, 4], label='g')
pie.pie([3, 1], labels=['most', 'rest'])
boxes.boxplot([[1, 2, 3, 4, 50]], tick_labels=['only'])
plt.show()`;

const SCIENCE = `
import aiohttp, bs4, cv2, docx, imageio, nltk, orjson, plotly, skimage, soundfile, sympy, textblob, xarray, xlrd
from scipy.optimize import brentq
from sklearn.linear_model import LinearRegression
line = LinearRegression().fit([[0], [1], [2]], [1, 3, 5])
[round(line.predict([[10]])[0]), round(brentq(lambda x: x * x - 9, 0, 5)), str(sympy.diff(sympy.Symbol("x") ** 2))]`;

export function interpreter(world) {
  let sandbox;
  const run = (code, options) => sandbox.runCode(code, { ...SLOW, ...options });
  const printed = async (code, options) => (await run(code, options)).logs.stdout.join('');

  /** Resolves once the code has printed. */
  async function begin(code, options) {
    const begun = Promise.withResolvers();
    const ended = run(code, { ...options, onStdout: begun.resolve });
    await Promise.race([begun.promise, ended]);
    return { ended };
  }

  beforeAll(async () => {
    sandbox = await Sandbox.create({ ...OPTIONS, envs: { A: 'sandbox' }, network: { allowPublicTraffic: false } });
  });
  afterAll(() => sandbox?.kill());

  test('code keeps its state, and gives output, a result or an error', async () => {
    const first = await run('import sys; x = 20; print("ü" * 70_000); print("no", file=sys.stderr); "a\\nb"');
    expect(first).toMatchObject({ text: 'a\nb', executionCount: 1, error: undefined });
    expect(first.logs.stderr.join('')).toBe('no\n');
    expect(first.logs.stdout.join('')).toBe(`${'ü'.repeat(70_000)}\n`);

    expect((await run('x += 1\nx / 0')).error).toMatchObject({
      name: 'ZeroDivisionError',
      value: 'division by zero',
      traceback: expect.stringContaining('----> 2 x / 0'),
    });
    await sandbox.files.write('mine.py', 'factor = 2');
    expect(await run('import mine; x * mine.factor')).toMatchObject({ text: '42', executionCount: 3 });
    expect((await printed('!pwd')).trim()).toBe('/home/user');

    const { steps } = (await world.server.api('GET', `/sandboxes/${sandbox.sandboxId}/steps`)).body;
    expect(steps.slice(0, 3)).toMatchObject([
      { kind: 'code', exitCode: 0 },
      { kind: 'code', command: 'x += 1\nx / 0', exitCode: 1, error: 'ZeroDivisionError' },
      { kind: 'write' },
    ]);
  });

  test('output arrives while the code runs', async () => {
    const { ended } = await begin(
      'import os, time\nprint("waiting")\nwhile not os.path.exists("go"): time.sleep(0.1)\n7',
    );
    await sandbox.files.write('go', '');
    expect((await ended).text).toBe('7');
  });

  test("code sees the sandbox's variables, and a run's own only in that run", async () => {
    const read = 'import os; print(*map(os.getenv, ["A", "B", "E2B_SANDBOX_ID"]))';
    expect(await printed(read, { envs: { A: 'run', B: `'"😀` } })).toBe(`run '"😀 ${sandbox.sandboxId}\n`);
    expect(await printed(read)).toBe(`sandbox None ${sandbox.sandboxId}\n`);
  });

  test('a table comes with its data, and a plot as a PNG with its charts', async () => {
    const [table] = (await run('import pandas; pandas.DataFrame({"a": [1, None], "b": ["x", "y"]})')).results;
    expect(table).toMatchObject({ data: { a: [1, null], b: ['x', 'y'] }, html: expect.stringContaining('<table') });

    const { results, error } = await run(CHARTS);
    expect([error, results.length]).toEqual([undefined, 1]);
    expect(Buffer.from(results[0].png, 'base64').toString('latin1', 0, 4)).toBe('\x89PNG');
    const days = [
      ['2020-01-01T00:00:00', 1],
      ['2020-01-06T00:00:00', null],
    ];
    const bar = (label, value) => ({ label, value, group: 'g' });
    const box = { label: 'only', min: 1, first_quartile: 2, median: 3, third_quartile: 4, max: 4, outliers: [50] };
    expect(results[0].chart).toMatchObject({
      type: 'superchart',
      title: 'All',
      elements: [
        { type: 'line', title: 'Line', y_unit: 'm/s', x_scale: 'datetime', elements: [{ label: 'a', points: days }] },
        { type: 'scatter', y_scale: 'categorical', y_ticks: ['x', 'y'] },
        { type: 'bar', elements: [bar('p', 3), bar('q', 4)] },
        { type: 'pie', elements: [{ label: 'most', angle: 270 }, { angle: 90 }] },
        { type: 'box_and_whisker', elements: [box] },
      ],
    });
  });

  test('the scientific packages load and compute', async () => {
    expect(await run(SCIENCE)).toMatchObject({ error: undefined, results: [{ json: [21, 3, '2*x'] }] });
  });

  test('code is interrupted when its client leaves, and never starts if that has left before its turn', async () => {
    await run('steps = []');
    const leave = new AbortController();
    const code =
      'import time\ntry:\n  print("begun")\n  time.sleep(9999)\nexcept KeyboardInterrupt: steps.append("stop")';
    const answer = await post('/execute', { code }, sandbox.envdAccessToken, leave.signal);
    const lines = answer.body.pipeThrough(new TextDecoderStream()).getReader();
    for (let text = ''; !text.includes('begun');) text += (await lines.read()).value;

    await expect(run('steps.append("queued")', { timeoutMs: 200 })).rejects.toBeInstanceOf(TimeoutError);
    // The server has seen that connection close by the time that it answers a later one.
    await sandbox.listCodeContexts();
    leave.abort();
    expect((await run('steps')).results[0].json).toEqual(['stop']);
  });

  test('contexts are separate, and can be listed, restarted and removed', async () => {
    const context = await sandbox.createCodeContext({ cwd: '/tmp' });
    expect(context).toMatchObject({ language: 'python', cwd: '/tmp' });
    expect((await sandbox.listCodeContexts()).at(-1)).toEqual(context);
    await run('outside = 1');
    expect(await printed('import os; print(os.getcwd(), "outside" in dir())', { context })).toBe('/tmp False\n');

    const { ended } = await begin('inside = 1; print("busy"); import time; time.sleep(9999)', { context });
    await sandbox.restartCodeContext(context);
    expect((await ended).error).toMatchObject({ name: 'KernelEnded', value: 'The context was restarted.' });
    expect(await printed('import os; print("inside" in dir(), os.environ["A"])', { context })).toBe('False sandbox\n');

    expect((await run('os._exit(1)', { context })).error.value).toContain("The context's state is lost");
    expect((await run('1 + 1', { context })).text).toBe('2');

    await sandbox.removeCodeContext(context);
    expect(await sandbox.listCodeContexts()).not.toContainEqual(context);
    await expect(run('1', { context })).rejects.toBeInstanceOf(NotFoundError);
  });

  test('a run has its checkpoint, and a death or a lack of memory is named', async () => {
    const own = await Sandbox.create({ ...OPTIONS, metadata: { 'aenv.checkpoints': 'true' } });
    await own.runCode('kept = 1', SLOW);
    const onStdout = () => process.kill(world.server.vmmOf(own.sandboxId), 'SIGKILL');
    const cut = await own.runCode('kept = 2; print(); import time; time.sleep(999)', { ...SLOW, onStdout });
    expect(cut.error.value).toContain('This step was interrupted');
    expect((await own.runCode('kept', SLOW)).text).toBe('1');
    await own.runCode('hog = []\nwhile True: hog.append(b"x" * 2**24)', SLOW);
    const { steps } = (await world.server.api('GET', `/sandboxes/${own.sandboxId}/steps`)).body;
    expect(steps.at(-1)).toMatchObject({ cause: 'out-of-memory', checkpoint: expect.any(String) });
    await own.kill();
  });

  test('Bash keeps its state too', async () => {
    await run('kept=1', { language: 'bash' });
    expect(await printed('echo "$kept $A $B"', { language: 'bash', envs: { B: "it's\t!" } })).toBe(
      "1 sandbox it's\t!\n",
    );
  });

  function post(path, body, token, signal) {
    const routing = { 'e2b-sandbox-id': sandbox.sandboxId, 'e2b-sandbox-port': '49999' };
    const tokens = { 'e2b-traffic-access-token': sandbox.trafficAccessToken, 'x-access-token': token };
    // A client's own copy of this header must count for nothing.
    const headers = { ...routing, ...tokens, 'x-aenv-variables': btoa('{}') };
    return fetch(world.server.url + path, { method: 'POST', headers, body: JSON.stringify(body), signal });
  }

  test('code needs the access token, and bad input is refused with a reason', async () => {
    for (const token of ['', 'wrong']) expect((await post('/execute', { code: '1' }, token)).status).toBe(401);
    expect(await (await post('/execute', { code: 1 }, sandbox.envdAccessToken)).json()).toEqual({
      code: 400,
      message: 'code: must be a string.',
    });
    await expect(run('1', { language: 'cobol' })).rejects.toThrow(/cobol is not supported; this template has python/);
    await expect(run('1', { envs: { 'A=': '' } })).rejects.toThrow(/env_vars/);
    await expect(sandbox.createCodeContext({ cwd: '/missing' })).rejects.toThrow(/\/missing is not a folder/);
  });

  test('state follows a pause and a fork, and new sandboxes draw their own random numbers', async () => {
    await run('kept = "in memory"');
    await sandbox.pause();
    await sandbox.connect({ timeoutMs: OPTIONS.timeoutMs });
    const [fork] = await sandbox.fork({ timeoutMs: OPTIONS.timeoutMs });
    const { text } = await fork.runCode('import os; kept + " of " + os.environ["E2B_SANDBOX_ID"]', SLOW);
    expect(text).toBe(`in memory of ${fork.sandboxId}`);
    await fork.kill();

    const draws = [];
    for (const _ of [1, 2]) {
      const fresh = await Sandbox.create(OPTIONS);
      draws.push(...(await fresh.runCode(DRAW, SLOW)).results[0].json);
      await fresh.kill();
    }
    expect(new Set(draws).size).toBe(4);
  });

  for (const [flavour, tags] of PYTHON_FLAVOURS) {
    test(`the Python SDK's ${flavour} runs code`, { tags }, async () => {
      const script = join(import.meta.dirname, 'run-code.py');
      expect((await world.python([script, flavour, sandbox.sandboxId])).stdout).toBe('done');
    });
  }
}
