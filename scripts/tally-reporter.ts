import { writeFileSync } from 'node:fs';
import type { Reporter, TestModule } from 'vitest/node';
import { NOTHING } from './tally.ts';

/** Says why tests were skipped, and leaves the counts in the file that AENV_TALLY names. */
export default class TallyReporter implements Reporter {
  onTestRunEnd(modules: readonly TestModule[]): void {
    const tally = { ...NOTHING };
    for (const module of modules) {
      const failedBefore = tally.failed;
      for (const test of module.children.allTests()) {
        const result = test.result();
        tally[result.state === 'pending' ? 'skipped' : result.state] += 1;
        if (result.state === 'skipped' && result.note) console.log(`Skipped: ${test.fullName}: ${result.note}`);
      }
      // The file did not load, or one of its hooks failed.
      if (module.state() === 'failed' && tally.failed === failedBefore) tally.failed += 1;
    }
    if (process.env.AENV_TALLY) writeFileSync(process.env.AENV_TALLY, JSON.stringify(tally));
  }
}
