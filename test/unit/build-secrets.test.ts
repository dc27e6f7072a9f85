import { join } from 'node:path';
import * as fc from 'fast-check';
import { expect, test } from 'vitest';
import { mountedSecrets, readSecrets } from '../../cli/client/secrets.ts';
import { AenvError } from '../../domain/errors.ts';
import { Masker } from '../../host/builds/masking.ts';
import { folderWith } from '../support/setup.ts';

async function masked(secrets, chunks) {
  const written = [];
  const log = { output: () => ({ write: (data) => written.push(data), end() {} }) };
  await new Masker(secrets.map((secret) => Buffer.from(secret))).during(log, async (log) => {
    const output = log.output();
    for (const chunk of chunks) output.write(Buffer.from(chunk), 'stdout');
    output.end();
  });
  return Buffer.concat(written).toString();
}

test('a secret is masked wherever the output is cut', () => {
  const secrets = ['tök$&en\n', '{\r\n  "key": "value"\r\n}', 'pw'];
  const output = Buffer.from('a tök$&en b\n{\n"key": "value"}\rpwpw é');
  const check = async (cuts) => {
    const ends = [...cuts.sort((a, b) => a - b), output.length];
    const chunks = ends.map((end, index) => output.subarray(ends[index - 1] ?? 0, end));
    expect(await masked(secrets, chunks)).toBe('a **** b\n{\n****}\r******** é');
  };
  return fc.assert(fc.asyncProperty(fc.array(fc.nat(output.length)), check), { seed: 1 });
});

test('a secret is masked in a line too long to hold back', async () => {
  const filler = 'x'.repeat(200_000);
  expect(await masked(['secret'], [`${filler}sec`, `ret${filler}`])).toBe(`${filler}****${filler}`);
});

test('an error keeps its kind, and loses the secret', async () => {
  const failing = () => Promise.reject(new AenvError('invalid', 'no file "hunter2"', { cause: 'hunter2' }));
  const error = await new Masker([Buffer.from('hunter2')]).during({}, failing).catch((thrown) => thrown);
  expect([error.kind, error.message, error.cause]).toEqual(['invalid', 'no file "****"', undefined]);
});

test('--secret reads files byte for byte, and variables', async () => {
  const path = join(await folderWith({ 'a,b': '\uFEFFx\r\n' }), 'a,b');
  const given = [`id=file,"src=${path}"`, 'id=named,env=V', 'id=V', 'type=env,id=typed,source=V', 'id=EMPTY'];
  const secrets = await readSecrets(given, { V: 'v', EMPTY: '' });
  expect([...secrets].map(([id, value]) => `${id}=${value}`)).toEqual([
    'file=\uFEFFx\r\n',
    'named=v',
    'V=v',
    'typed=v',
    'EMPTY=',
  ]);
  const stages = [{ steps: [{ type: 'RUN', mounts: [{ type: 'secret', id: 'V' }] }, { type: 'RUN' }] }];
  expect(mountedSecrets({ stages }, secrets)).toEqual({ V: btoa('v') });
});

test.each([
  ['src=x', 'each needs an id'],
  ['id=a,value=hunter2', 'write id=name,src=file or id=name,env=VARIABLE.'],
  ['id=a,type=ssh', 'the type of a must be file or env'],
  ['id=a,env=UNSET', 'the variable for a is not set'],
  ['id=a,src=/absent', 'the file for a cannot be read (ENOENT: no such file or directory)'],
  ['id=a,src=/dev/zero', "a build's secrets may have at most 500 KiB"],
])('--secret %s is refused', async (given, message) => {
  await expect(readSecrets([given], {})).rejects.toThrow(`--secret: ${message}`);
});
