import type { UseQueryResult } from '@tanstack/react-query';
import type { ReactNode } from 'react';
import type { SandboxEvent, SandboxEvents } from '../../../domain/history.ts';
import type { StepView } from '../../../domain/timeline/steps.ts';
import { formatDuration } from '../../../util/format.ts';
import { printable } from '../../../util/printable.ts';
import { type Api, hasStatus, type Page, route } from '../../api/client.ts';
import { PAGE_SIZE, useRead } from '../../api/hooks.ts';
import { Steps, type Summary } from '../../api/schemas.ts';
import { textIn } from '../../ui/dialog.tsx';
import { Choices, useQueryParams } from '../../ui/params.tsx';
import { Card } from '../../ui/screen.tsx';
import { Empty, Loaded } from '../../ui/states.tsx';
import { Pager } from '../../ui/table.tsx';
import { Clock } from '../../ui/values.tsx';
import { StepRow } from './step.tsx';

interface View {
  /** The page's newest step. Absent for the sandbox's newest. */
  from?: number;
  failed: boolean;
}

async function readSteps(api: Api, id: string, { from, failed }: View, signal: AbortSignal): Promise<Page<StepView[]>> {
  const query = { order: 'desc', limit: PAGE_SIZE, failed, nextToken: from };
  const { body, next } = await api.page(route`/sandboxes/${id}/steps`, Steps, { query, signal });
  return { body: body.steps, next };
}

const EventRow = ({
  event: { type, timestamp, summary, durationMs, node, key, error },
}: {
  event: SandboxEvent;
}): ReactNode => (
  <div className="entry event">
    <span className="mark" />
    <span className="kind">{type}</span>
    <span className="what">
      {printable(summary)}
      {node && ` on ${node}`}
      {key && ` by ${key}`}
      {error && <span className="bad"> {printable(error)}</span>}
    </span>
    <span className="took">{durationMs !== undefined && formatDuration(durationMs)}</span>
    <Clock at={timestamp} />
  </div>
);

/** The events that fall among a page's steps. Pages overlap by a step, so that none falls between two. */
function eventsAmong(
  events: SandboxEvent[],
  { body: steps, next }: Page<StepView[]>,
  isNewest: boolean,
): SandboxEvent[] {
  const [newest, oldest] = [isNewest ? undefined : steps[0], next === undefined ? undefined : steps.at(-1)];
  return events.filter(
    ({ timestamp }) => (!newest || timestamp < newest.startedAt) && (!oldest || timestamp >= oldest.startedAt),
  );
}

/** The steps keep their order, whatever the clocks of their hosts say. Both lists have the newest first. */
function merged(steps: StepView[], events: SandboxEvent[]): (StepView | SandboxEvent)[] {
  const rest = [...events];
  const since = ({ startedAt }: StepView): SandboxEvent[] =>
    rest.splice(0, rest.findLastIndex(({ timestamp }) => timestamp >= startedAt) + 1);
  return [...steps.flatMap((step) => [...since(step), step]), ...rest];
}

export function Timeline({ sandbox, events }: { sandbox: Summary; events: UseQueryResult<SandboxEvents> }): ReactNode {
  const { sandboxID: id, state } = sandbox;
  const [params, change] = useQueryParams();
  const view: View = {
    from: Number(/^[1-9]\d{0,8}$/.exec(params.get('from') ?? '')) || undefined,
    failed: params.has('failed'),
  };
  const result = useRead(['steps', id, view], (api, signal) => readSteps(api, id, view, signal), {
    mode: state === 'running' ? 'live' : undefined,
    version: state,
    smooth: true,
  });
  const open = params.getAll('step');
  const toggle = (number: string): void =>
    change(
      { step: open.includes(number) ? open.filter((other) => other !== number) : [...open, number] },
      { replace: true },
    );

  const { body: steps = [], next } = result.data ?? {};
  // A page that begins below its `from` has reached the newest step.
  const isNewest = view.from === undefined || (!view.failed && (steps[0]?.number ?? 0) < view.from);
  const goTo = (from: number | undefined) => (): void => change({ from: from?.toString() });
  const newer = goTo(view.failed ? undefined : (view.from ?? 0) + PAGE_SIZE - 1);
  const older = goTo(view.failed ? Number(next) : steps.at(-1)?.number);

  function list(page: Page<StepView[]>): ReactNode {
    const shown = view.failed ? [] : eventsAmong((events.data?.events ?? []).toReversed(), page, isNewest);
    return (
      <>
        <ol className="timeline" aria-label="Timeline">
          {merged(page.body, shown).map((entry, at) =>
            'number' in entry ? (
              <StepRow
                key={entry.number}
                sandbox={sandbox}
                step={entry}
                isOpen={open.includes(String(entry.number))}
                toggle={() => toggle(String(entry.number))}
              />
            ) : (
              <li key={`event ${at}`}>
                <EventRow event={entry} />
              </li>
            ),
          )}
        </ol>
        {page.body.length === 0 &&
          (view.failed ? (
            <Empty title="No step has failed" />
          ) : (
            <Empty title="No steps" command={state === 'ended' ? undefined : `aenv exec ${id} ls`}>
              A step is a command, a run of code, or a change to a file.
            </Empty>
          ))}
      </>
    );
  }

  return (
    <Card>
      <div className="card-head">
        <Choices
          label="Steps"
          value={view.failed ? 'failed' : 'all'}
          choices={[
            ['all', 'All steps'],
            ['failed', 'Failed'],
          ]}
          onChange={(value) => change({ failed: value === 'failed' ? 'true' : undefined, from: undefined })}
        />
        <form
          onSubmit={(event) => {
            event.preventDefault();
            const step = textIn(new FormData(event.currentTarget), 'step');
            change({ from: step, step, failed: undefined });
          }}
        >
          <input
            className="short"
            name="step"
            type="number"
            min={1}
            max={999_999_999}
            aria-label="Go to step"
            placeholder="Go to step"
          />
        </form>
      </div>
      {events.error && (
        <p className="notice warn">
          {hasStatus(events.error, 404)
            ? 'Temporal no longer has its events.'
            : `Its events could not be loaded. ${events.error.message}`}
        </p>
      )}
      <Loaded result={result}>{list}</Loaded>
      <Pager
        previous={isNewest ? undefined : newer}
        next={next === undefined ? undefined : older}
        names={[view.failed ? 'Newest' : 'Newer', 'Older']}
      />
    </Card>
  );
}
