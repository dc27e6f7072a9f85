import { expect, test } from 'vitest';
import { CLIENT_STATE, SandboxState } from '../../domain/sandbox.ts';
import { after, afterStart, afterStop, isIntent } from '../../domain/transitions.ts';

const EVENTS = ['pause', 'resume', 'suspend', 'wake', 'done', 'fail', 'end'];
const endAt = '2030-01-01T00:00:00.000Z';
const statusIn = (state) => ({ revision: 7, state, endAt, host: 'a', snapshot: { id: 'old', host: 'a' } });

function next(state, event) {
  try {
    return after(statusIn(state), event).state;
  } catch (error) {
    expect(error).toMatchObject({ kind: 'conflict' });
    return undefined;
  }
}

test('every state can be reached from a start, and each but the end can end', () => {
  const reached = new Set(['starting']);
  for (const state of reached) for (const event of EVENTS) reached.add(next(state, event) ?? state);
  expect(reached).toEqual(new Set(SandboxState.options));
  expect(SandboxState.options.filter((state) => next(state, 'end') !== 'ended')).toEqual(['ended']);
  expect(EVENTS.filter((event) => next('ended', event))).toEqual([]);
});

test('clients see no change in an intent, and its failure returns to the state before it', () => {
  const steps = SandboxState.options.flatMap((from) =>
    EVENTS.map((event) => ({ from, to: next(from, event) })).filter(({ to }) => to && isIntent(to)),
  );
  expect(steps.map(({ to }) => to).sort()).toEqual(['pausing', 'resuming', 'suspending', 'waking']);
  for (const { from, to } of steps) expect([CLIENT_STATE[to], next(to, 'fail')]).toEqual([CLIENT_STATE[from], from]);
});

test('a start or a resume begins the TTL, and a wake leaves it running', () => {
  const started = { host: 'b', at: Date.parse('2031-01-01T00:00:00Z') };
  const ends = ['starting', 'resuming', 'waking'].map((state) => afterStart(statusIn(state), started, 60).endAt);
  expect(ends).toEqual(['2031-01-01T00:01:00.000Z', '2031-01-01T00:01:00.000Z', endAt]);
  const resumed = afterStart({ ...statusIn('resuming'), keptMemory: true }, started, 60);
  expect(resumed).toMatchObject({ revision: 7, state: 'running', host: 'b', keptMemory: undefined });
});

test('only a pause says whether memory was kept', () => {
  const snapshot = { id: 'new', host: 'a' };
  expect(afterStop(statusIn('pausing'), snapshot, { keptMemory: false })).toEqual({
    ...statusIn('paused'),
    snapshot,
    keptMemory: false,
  });
  expect(afterStop(statusIn('suspending'), snapshot, { keptMemory: true })).toEqual({
    ...statusIn('suspended'),
    snapshot,
  });
});
