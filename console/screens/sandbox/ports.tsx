import type { ReactNode } from 'react';
import { OpenPorts } from '../../../domain/network.ts';
import { route } from '../../api/client.ts';
import { useGet } from '../../api/hooks.ts';
import type { Summary } from '../../api/schemas.ts';
import { Icon } from '../../ui/icons.tsx';
import { Card } from '../../ui/screen.tsx';
import { Empty, Loaded } from '../../ui/states.tsx';
import { Table } from '../../ui/table.tsx';

function Address({ host, isPublic }: { host: string; isPublic: boolean }): ReactNode {
  const url = `${location.protocol}//${host}`;
  if (!isPublic) return <code>{url}</code>;
  return (
    <a className="with-icon mono" href={url} target="_blank" rel="noreferrer">
      {url} <Icon name="external" />
    </a>
  );
}

function Listening({ id }: { id: string }): ReactNode {
  const result = useGet(route`/sandboxes/${id}/ports`, OpenPorts, { mode: 'costly' });
  return (
    <Card title="Listening ports" actions={<button onClick={() => void result.refetch()}>Refresh</button>}>
      <Loaded result={result}>
        {({ ports, public: isPublic }) =>
          ports.length === 0 ? (
            <Empty title="Nothing listens" command={`aenv exec ${id} -- python3 -m http.server 8080`} />
          ) : (
            <>
              <Table
                label="Ports"
                rows={ports}
                keyOf={({ host }) => host}
                columns={[
                  { name: 'Port', cell: ({ port }) => port },
                  { name: 'Address', kind: 'wide', cell: ({ host }) => <Address host={host} isPublic={isPublic} /> },
                ]}
              />
              <p className="card-foot muted">
                {isPublic
                  ? 'Anyone who knows an address can reach it.'
                  : 'A request needs the sandbox’s traffic access token in e2b-traffic-access-token.'}
              </p>
            </>
          )
        }
      </Loaded>
    </Card>
  );
}

export function Ports({ sandbox: { sandboxID: id, state, suspended } }: { sandbox: Summary }): ReactNode {
  if (state === 'running' && !suspended) return <Listening id={id} />;
  if (state === 'ended') {
    return (
      <Card>
        <Empty title="It has ended, so nothing listens" />
      </Card>
    );
  }
  return (
    <Card>
      <Empty title={`It is ${suspended ? 'suspended' : state}, so nothing listens`} command={`aenv exec ${id} true`}>
        Looking does not wake it. This command does.
      </Empty>
    </Card>
  );
}
