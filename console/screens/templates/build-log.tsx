import { useQuery } from '@tanstack/react-query';
import { type ReactNode, useLayoutEffect, useRef } from 'react';
import { type Api, type Call, hasStatus, route } from '../../api/client.ts';
import { BuildProgress } from '../../api/schemas.ts';
import { useSession } from '../../session/context.ts';
import { Card } from '../../ui/screen.tsx';
import { Empty, Loaded } from '../../ui/states.tsx';
import { BuildBadge, Clock, counted, readable, withoutEscapes } from '../../ui/values.tsx';

const READ_AT_ONCE = 1_000;
const KEPT_LINES = 5_000;
const FOLLOW_MS = 1_000;
/** A reader who is this near the end is following it. */
const NEAR_END_PX = 40;

/** `read` counts the lines that were dropped from its start too. */
type Log = BuildProgress & { read: number };

const isOver = (log: Log | undefined): boolean => log?.status === 'ready' || log?.status === 'error';

async function readOn(api: Api, path: string, call: Call, before: Log | undefined): Promise<Log> {
  let { read = 0, logEntries = [] } = before ?? {};
  for (;;) {
    const more = await api.json(path, BuildProgress, { ...call, query: { logsOffset: read, limit: READ_AT_ONCE } });
    read += more.logEntries.length;
    logEntries = [...logEntries, ...more.logEntries].slice(-KEPT_LINES);
    if (more.logEntries.length < READ_AT_ONCE) return { ...more, logEntries, read };
  }
}

function Lines({ read, logEntries }: Log): ReactNode {
  const [box, follows] = [useRef<HTMLDivElement>(null), useRef(true)];
  useLayoutEffect(() => {
    if (follows.current) box.current?.scrollTo(0, box.current.scrollHeight);
  }, [box, follows, read]);
  const dropped = read - logEntries.length;
  return (
    <div
      ref={box}
      className="log"
      role="log"
      aria-label="Build log"
      tabIndex={0}
      onScroll={({ currentTarget: { scrollTop, scrollHeight, clientHeight } }) => {
        follows.current = scrollTop + clientHeight > scrollHeight - NEAR_END_PX;
      }}
    >
      {dropped > 0 && <div className="muted">{counted(dropped, 'earlier line')} left out</div>}
      {logEntries.map(({ timestamp, level, message }, at) => (
        <div key={dropped + at} className={{ debug: 'muted', info: undefined, warn: 'warn', error: 'bad' }[level]}>
          <Clock at={timestamp} />
          <span>{readable(withoutEscapes(message))}</span>
        </div>
      ))}
    </div>
  );
}

/** It follows a build that is under way, and asks only for the lines that are new. */
export function BuildLog({
  templateID,
  buildID,
  team,
}: {
  templateID: string;
  buildID: string;
  team?: string;
}): ReactNode {
  const { api } = useSession();
  const path = route`/templates/${templateID}/builds/${buildID}/status`;
  const result = useQuery<Log>({
    queryKey: [path, team],
    queryFn: ({ client, queryKey, signal }) => readOn(api, path, { team, signal }, client.getQueryData(queryKey)),
    refetchInterval: ({ state: { data, error } }) =>
      data !== undefined && !isOver(data) && !hasStatus(error, 404) && FOLLOW_MS,
  });
  return (
    <Card
      title={`Log of build ${buildID.slice(0, 8)}`}
      actions={result.data && <BuildBadge status={result.data.status} />}
    >
      <Loaded result={result}>
        {(log) => (
          <>
            {log.reason && <p className="notice bad">{readable(log.reason.message.split('\n', 1)[0] ?? '')}</p>}
            {log.read > 0 ? (
              <Lines {...log} />
            ) : (
              <Empty title={isOver(log) ? 'This build has no log' : 'Nothing is logged yet'} />
            )}
          </>
        )}
      </Loaded>
    </Card>
  );
}
