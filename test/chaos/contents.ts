// What the model knows of a sandbox's files. Each file is written once, and its text follows from its path.
import { createHash } from 'node:crypto';

export const DISK = '/home/user';
export const MEMORY = '/dev/shm';

const digestOf = (path, bytes) => createHash('shake256', { outputLength: bytes }).update(path).digest();

/** Up to 128 KiB. */
export const textOf = (path) => digestOf(path, 1 + digestOf(path, 2).readUInt16BE()).toString('hex');

export class Contents {
  /** A write that got no answer `may` have happened, in part or later on. */
  constructor(must = [], may = []) {
    this.must = must;
    this.may = may;
  }

  with(path) {
    return new Contents([...this.must, path], this.may);
  }

  perhapsWith(path) {
    return new Contents(this.must, [...this.may, path]);
  }

  withoutMemory() {
    return new Contents(...[this.must, this.may].map((paths) => paths.filter((path) => path.startsWith(DISK))));
  }

  /** How these sizes, by path, differ from what must be there. Empty if they do not. */
  differences(sizes) {
    const lost = this.must.filter((path) => sizes.get(path) !== textOf(path).length);
    const foreign = [...sizes.keys()].filter((path) => !this.must.includes(path) && !this.may.includes(path));
    const doubled = [...sizes].filter(([path, size]) => size > textOf(path).length);
    return [
      ...doubled.map(([path]) => `${path} was written twice`),
      ...lost.map((path) => `${path} is lost`),
      ...foreign.map((path) => `${path} should not be there`),
    ];
  }
}
