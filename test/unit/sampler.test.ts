import { expect, onTestFinished, test, vi } from 'vitest';
import { Traffic } from '../../host/sandboxes/traffic.ts';
import { Sampler } from '../../worker/sampler.ts';

test('a guest that is in use is sampled unasked, and an idle one only when someone asks', async () => {
  vi.useFakeTimers({ toFake: ['Date'], now: 0 });
  const agent = { metrics: async () => ({}) };
  const all = ['used', 'idle'].map((id) => ({ id, agent, samples: [], traffic: new Traffic() }));
  const [used, idle] = all;
  const find = (id) => all.find((sandbox) => sandbox.id === id);
  const sampler = new Sampler(
    { running: () => all, find },
    { add: (id, { metric }) => find(id).samples.push(metric) },
    console,
  );
  const stopping = new AbortController();
  onTestFinished(() => {
    stopping.abort();
    vi.useRealTimers();
  });

  used.traffic.begin();
  vi.setSystemTime(1_000);
  void sampler.watch(stopping.signal);
  vi.setSystemTime(6_000);
  await expect.poll(() => used.samples, { timeout: 20_000 }).toHaveLength(1);
  expect(idle.samples).toEqual([]);

  await Promise.all([sampler.refresh('idle'), sampler.refresh('idle')]);
  await expect.poll(() => idle.samples, { timeout: 20_000 }).toHaveLength(1);
  expect(idle.traffic.usedSince(1)).toBe(false);
});
