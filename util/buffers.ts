import { setFlagsFromString } from 'node:v8';

/**
 * V8 collects the whole heap after each 64 MB of buffers, which would be half the cost of a transfer. So buffers count
 * towards the heap's own limit, and the young generation, which they barely fill, is collected before they add up.
 */
export function collectBuffersYoung(): void {
  setFlagsFromString('--external-memory-accounted-in-global-limit');
  setFlagsFromString('--minor-gc-task-trigger=25');
}
