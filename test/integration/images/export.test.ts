/**
 * Exports of disks that no guest has run on. One block daemon and one registry serve all of these.
 * @module-tag again
 */
import { afterAll, beforeAll, describe } from 'vitest';
import { files } from './export/files.ts';
import { ownFiles } from './export/own-files.ts';
import { pushes } from './export/pushes.ts';
import { Rig } from './export/rig.ts';

const rig = new Rig();
beforeAll(() => rig.start());
afterAll(() => rig.stop());

describe('files:', () => files(rig));
describe("aenv's own files:", () => ownFiles(rig));
describe('pushes:', () => pushes(rig));
