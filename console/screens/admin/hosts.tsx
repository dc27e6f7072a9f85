import type { ReactNode } from 'react';
import { z } from 'zod';
import type { Space } from '../../../domain/hosts/host.ts';
import { NodeDetail, NodeView } from '../../../domain/hosts/nodes.ts';
import { formatBytes } from '../../../util/format.ts';
import { route } from '../../api/client.ts';
import { useChange, useGet, usePages } from '../../api/hooks.ts';
import { useSession } from '../../session/context.ts';
import { Confirm } from '../../ui/confirm.tsx';
import { Card, Screen } from '../../ui/screen.tsx';
import { Empty, Loaded, Problem } from '../../ui/states.tsx';
import { Pager, Table } from '../../ui/table.tsx';
import { Badge, counted, formatMiB, Meter, NONE } from '../../ui/values.tsx';

const Nodes = z.array(NodeView);
/** Each is asked for its state. */
const QUERY = { limit: 25 };
const TONES = { ready: 'good', draining: 'warn', drained: 'plain', unreachable: 'bad', lost: 'bad' } as const;

const spaceOf = (space: Space | undefined): ReactNode =>
  space ? <Meter used={space.totalBytes - space.freeBytes} limit={space.totalBytes} format={formatBytes} /> : NONE;

function WaitingFor({ id }: { id: string }): ReactNode {
  const { data } = useGet(route`/nodes/${id}`, NodeDetail, { mode: 'live' });
  return data?.waitingFor && <div className="warn">Waiting for {data.waitingFor}</div>;
}

function Drain({ id, state, load }: NodeView): ReactNode {
  const path = route`/nodes/${id}/drain`;
  const undrain = useChange((api) => api.fetch(path, { method: 'DELETE' }));
  if (state === 'lost') return null;
  if (state === 'draining' || state === 'drained') {
    return (
      <>
        <button aria-label={`Undrain ${id}`} onClick={() => undrain.mutate()}>
          Undrain
        </button>
        <Problem error={undrain.error} />
      </>
    );
  }
  return (
    <Confirm name="Drain" subject={id} change={(api) => api.fetch(path, { method: 'POST' })}>
      It takes no more sandboxes, and moves {load ? `its ${counted(load.sandboxCount, 'machine')}` : 'its machines'} to
      other hosts. Their open connections break. One that fits nowhere else keeps running.
    </Confirm>
  );
}

const nameOf = ({ id, vmm, problem, state }: NodeView): ReactNode => (
  <>
    <strong>{id}</strong>
    <div className="muted">{vmm}</div>
    {problem && <div className="bad">{problem}</div>}
    {state === 'draining' && <WaitingFor id={id} />}
  </>
);

export function Hosts(): ReactNode {
  const { readOnly } = useSession().identity;
  const [result, paging] = usePages('/nodes', Nodes, { query: QUERY, mode: 'live' });
  return (
    <Screen title="Hosts">
      <Card>
        <Loaded result={result}>
          {({ body }) =>
            body.length === 0 ? (
              <Empty title="No host has joined" command="aenv worker">
                Run this as root on each host, with the fleet’s settings.
              </Empty>
            ) : (
              <Table
                label="Hosts"
                rows={body}
                keyOf={({ id }) => id}
                columns={[
                  { name: 'Host', kind: 'wide', cell: nameOf },
                  { name: 'State', cell: ({ state }) => <Badge tone={TONES[state]}>{state}</Badge> },
                  { name: 'Machines', kind: 'number', cell: ({ load }) => load?.sandboxCount ?? NONE },
                  {
                    name: 'Promised to guests',
                    cell: ({ load }) =>
                      load ? <Meter used={load.allocatedMemoryMB} limit={load.memoryMB} format={formatMiB} /> : NONE,
                  },
                  { name: 'Memory', cell: ({ load }) => spaceOf(load?.memory) },
                  { name: 'Disk', cell: ({ load }) => spaceOf(load?.disk) },
                  { name: 'To upload', kind: 'number', cell: ({ load }) => load?.localSnapshotCount ?? NONE },
                  !readOnly && { name: 'Actions', kind: 'actions', cell: (node) => <Drain {...node} /> },
                ]}
              />
            )
          }
        </Loaded>
        <Pager {...paging} />
      </Card>
    </Screen>
  );
}
