import { type ReactNode, useEffect, useRef, useState } from 'react';
import { type BulkAction, BulkResult, MatchCount } from '../../../domain/bulk.ts';
import { printable } from '../../../util/printable.ts';
import { route } from '../../api/client.ts';
import { useChange, useGet } from '../../api/hooks.ts';
import { useSession } from '../../session/context.ts';
import { Dialog, Opener } from '../../ui/dialog.tsx';
import { Loaded } from '../../ui/states.tsx';
import { counted, formatCount } from '../../ui/values.tsx';
import { type Filter, wordsOf } from './filter.tsx';

/** Small, so that the progress moves and a stop comes soon. */
const BATCH = 25;
const SHOWN_FAILURES = 5;

const ACTIONS = {
  pause: {
    verb: 'Pause',
    done: 'Paused',
    states: ['running'],
    effect: 'Each is saved, and its open connections break.',
  },
  resume: {
    verb: 'Resume',
    done: 'Resumed',
    states: ['paused'],
    effect: 'Each gets a timeout of up to 5 minutes. It is killed then, unless it was created to pause.',
  },
  kill: { verb: 'Kill', done: 'Killed', states: ['running', 'paused'], effect: 'This cannot be undone.' },
};

const statesOf = (action: BulkAction, { state }: Filter): string[] =>
  ACTIONS[action].states.filter((each) => state === 'all' || state === each);

const handledIn = ({ doneCount, skippedCount, failures }: BulkResult): number =>
  doneCount + skippedCount + failures.length;

const Outcome = ({ action, count, result }: { action: BulkAction; count: number; result: BulkResult }): ReactNode => (
  <>
    <progress value={handledIn(result)} max={count} />
    <p role="status">
      {ACTIONS[action].done} {formatCount(result.doneCount)} of {formatCount(count)}.
      {result.skippedCount > 0 && ` ${formatCount(result.skippedCount)} had changed meanwhile.`}
      {result.failures.length > 0 && ` ${formatCount(result.failures.length)} failed:`}
    </p>
    {result.failures.slice(0, SHOWN_FAILURES).map(({ sandboxID, message }) => (
      <p key={sandboxID} className="notice bad">
        <code>{sandboxID}</code> {message}
      </p>
    ))}
  </>
);

function BulkDialog({ action, filter, close }: { action: BulkAction; filter: Filter; close: () => void }): ReactNode {
  const { verb, effect } = ACTIONS[action];
  const { identity } = useSession();
  const { team, pairs, template, times } = filter;
  const states = statesOf(action, filter);
  const query = { ...filter.query, state: states.join() };
  const matches = useGet('/v2/sandboxes/count', MatchCount, { query, team, mode: 'costly' });
  const [result, setResult] = useState<BulkResult>();
  const isOpen = useRef(true);
  useEffect(() => () => void (isOpen.current = false), []);

  const change = useChange(async (api, { count, startedBefore }: MatchCount) => {
    // Sandboxes may have changed their state while the dialog was open.
    const now = await api.json('/v2/sandboxes/count', MatchCount, { query: { ...query, startedBefore }, team });
    if (now.count > count) {
      await matches.refetch();
      throw new Error('More sandboxes match by now, so nothing was done. Confirm the new count.');
    }
    let sum: BulkResult = { doneCount: 0, skippedCount: 0, failures: [] };
    let nextToken: string | undefined;
    setResult(sum);
    while (handledIn(sum) < count && isOpen.current) {
      const page = { ...query, startedBefore, limit: Math.min(BATCH, count - handledIn(sum)), nextToken };
      const { body, next } = await api.page(route`/v2/sandboxes/${action}`, BulkResult, {
        method: 'POST',
        query: page,
        team,
      });
      sum = {
        doneCount: sum.doneCount + body.doneCount,
        skippedCount: sum.skippedCount + body.skippedCount,
        failures: [...sum.failures, ...body.failures],
      };
      setResult(sum);
      if (next === undefined) return;
      nextToken = next;
    }
  });

  const { data } = matches;
  const howMany = counted(data?.count ?? 0, 'sandbox', 'sandboxes');
  const submit =
    data && data.count > 0 && !result
      ? { name: `${verb} ${howMany}`, danger: action === 'kill', run: () => change.mutate(data) }
      : undefined;
  const whose = filter.query.allTeams ? 'of all teams' : `of team ${team ?? identity.team}`;
  const conditions = [...pairs, ...(template ? [`the template ${template}`] : [])]
    .map((each) => printable(each))
    .join(', ');
  return (
    <Dialog
      title={`${verb} all that match`}
      onClose={close}
      submit={submit}
      change={change}
      closeName={change.isPending ? 'Stop' : undefined}
    >
      <Loaded result={matches} waiting="Counting…">
        {({ count }) =>
          result ? (
            <Outcome action={action} count={count} result={result} />
          ) : (
            <>
              <p>
                <strong>{howMany}</strong> {count === 1 ? 'matches' : 'match'}: {states.join(' or ')}, {whose}
                {times.map((since) => `, ${wordsOf(since)}`)}
                {conditions && `, with ${conditions}`}.
              </p>
              {count > 0 && <p className="muted">{effect} Sandboxes that start from now on are left alone.</p>}
            </>
          )
        }
      </Loaded>
    </Dialog>
  );
}

export function BulkButton({ action, filter }: { action: BulkAction; filter: Filter }): ReactNode {
  if (statesOf(action, filter).length === 0) return null;
  return (
    <Opener name={`${ACTIONS[action].verb} all…`} className={action === 'kill' ? 'danger' : undefined}>
      {(close) => <BulkDialog action={action} filter={filter} close={close} />}
    </Opener>
  );
}
