// The guest agent and E2B's in-sandbox protocol. The suites share one real machine until `abuse` ends it.
import { afterAll, afterEach, beforeAll, describe, expect } from 'vitest';
import { bareImageTests } from './envd/bare-image.ts';
import { binaryTests } from './envd/binary.ts';
import { commandTests } from './envd/commands.ts';
import { fileTests } from './envd/files.ts';
import { fuzzTests } from './envd/fuzz.ts';
import { abuseTests, guestTests } from './envd/guest.ts';
import { linuxTests } from './envd/linux.ts';
import { overwriteTests } from './envd/overwrites.ts';
import { protocolTests } from './envd/protocol.ts';
import { EnvdRig } from './envd/rig.ts';
import { streamTests } from './envd/streams.ts';
import { watchTests } from './envd/watches.ts';

const rig = new EnvdRig();

beforeAll(() => rig.start());
afterEach(() => {
  rig.reset();
  expect(rig.faults.splice(0)).toEqual([]);
});
afterAll(() => rig.stop());

describe.each([
  ['commands', commandTests],
  ['files', fileTests],
  ['overwrites', overwriteTests],
  ['watches', watchTests],
  ['protocol', protocolTests],
  ['binary protobuf', binaryTests],
  ['guest', guestTests],
  ['linux', linuxTests],
  ['streams', streamTests],
  ['fuzzing', fuzzTests],
  ['abuse', abuseTests],
  ['bare image', bareImageTests],
])('%s', (_name, tests) => {
  tests(rig);
});
