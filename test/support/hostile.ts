// Values for seeded fuzzing.
import * as fc from 'fast-check';

export const SEED = Number(process.env.AENV_TEST_SEED ?? 20_261_225);

/** Each is syntax somewhere that users' text goes: a query, a rule, a shell, a path, a header, a log or a terminal. */
export const LOADED_TEXTS = [
  `' OR WorkflowType != '`,
  '" OR "1"="1',
  '} ; flush ruleset ; {',
  '$(reboot) `reboot` ; reboot',
  '--help',
  'init=/bin/sh',
  '../../../secrets/api-key',
  'a\r\nX-Injected: yes',
  '\n{"level":60,"msg":"forged"}\n',
  '\u001b[2J\u001b]0;title\u0007\u202e',
  '%s%n %zz %00 \\ & = ? # , +',
  'constructor',
  'ü 😀',
];

export const hostileText = fc.oneof(
  fc.constantFrom(...LOADED_TEXTS, '', ' ', '.', '..', '\0', '\ud800', '__proto__', 'a'.repeat(20), 'x'.repeat(3000)),
  fc.string({ unit: 'binary' }),
  fc.stringMatching(/^[a-z0-9:_-]{1,24}$/),
);

export const hostileNumber = fc.constantFrom(
  0,
  1,
  -1,
  0.5,
  255,
  2 ** 16,
  2 ** 31,
  2 ** 32,
  2 ** 53 - 1,
  2 ** 64,
  1e300,
);

export const hostileValue = fc.oneof(hostileText, hostileNumber, fc.jsonValue({ maxDepth: 2 }));

/** `valid`, with about one part in `rarity` replaced by something else. */
export const spoiled = (valid, rarity = 6) =>
  fc.oneof({ weight: rarity - 1, arbitrary: valid }, { weight: 1, arbitrary: hostileValue });
