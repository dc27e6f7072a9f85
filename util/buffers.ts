import { setFlagsFromString } from 'node:v8';

/**
 * V8 collects the whole heap after each 64 MB of buffers, which would be half the cost of a transfer. They barely fill the
 * young generation, so that is collected at 5% of its size, before they add up.
 */
export function collectBuffersYoung(): void {
  setFlagsFromString('--minor-gc-task-trigger=5');
}
