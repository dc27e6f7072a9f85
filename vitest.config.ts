import { defineConfig } from 'vitest/config';

// The files of one run share a network namespace, so they take turns.
const withMachines = { fileParallelism: false, testTimeout: 120_000, hookTimeout: 240_000 };

export default defineConfig({
  test: {
    projects: [
      { test: { name: 'unit', include: ['test/unit/**/*.test.ts'], testTimeout: 30_000 } },
      { test: { name: 'integration', include: ['test/integration/**/*.test.ts'], ...withMachines } },
      { test: { name: 'e2e', include: ['test/e2e/**/*.test.ts'], ...withMachines } },
    ],
  },
});
