import { expect, test } from 'vitest';
import { toCsv } from '../../util/csv.ts';

test('numbers stay numbers, text is quoted, and a row is one line', () => {
  expect(toCsv([['a "b", c', 'two\nlines', 1.5, null, undefined, ''], [0]])).toBe(
    '"a ""b"", c","two\\nlines",1.5,,,""\r\n0\r\n',
  );
});

test.each([
  ['=1+1', "'=1+1"],
  ['+1', "'+1"],
  ['-1', "'-1"],
  ['@SUM(A1)', "'@SUM(A1)"],
  ['  =1', "'  =1"],
  ['＝1', "'＝1"],
  ['\t=1', '\\t=1'],
  ['\r=1', '\\r=1'],
  ['a;=1', "a;'=1"],
  ['a;"=1', `a;'""=1`],
  ['job-1=a@b', 'job-1=a@b'],
])('a spreadsheet finds no formula in %j', (text, cell) => {
  expect(toCsv([[text]])).toBe(`"${cell}"\r\n`);
});
