import type { ReactNode } from 'react';
import { z } from 'zod';
import { KeyView, NewKey } from '../../../domain/api-keys.ts';
import { route } from '../../api/client.ts';
import { useChange, useGet } from '../../api/hooks.ts';
import { useSession } from '../../session/context.ts';
import { Confirm } from '../../ui/confirm.tsx';
import { Dialog, Opener, textIn } from '../../ui/dialog.tsx';
import { Card, Screen } from '../../ui/screen.tsx';
import { Command, Empty, Loaded } from '../../ui/states.tsx';
import { Table } from '../../ui/table.tsx';
import { Badge, Time } from '../../ui/values.tsx';

const KeyList = z.array(KeyView);

function KeyDialog({ close }: { close: () => void }): ReactNode {
  const { teams, team } = useSession().identity;
  const change = useChange((api, fields: FormData) => {
    const body = { name: textIn(fields, 'name'), team: textIn(fields, 'team'), readOnly: fields.has('readOnly') };
    return api.json('/keys', NewKey, { method: 'POST', body });
  });
  if (change.data) {
    return (
      <Dialog title={`Key ${change.data.name}`} onClose={close}>
        <p>Copy it now. It is not shown again.</p>
        <Command text={change.data.key} />
      </Dialog>
    );
  }
  return (
    <Dialog title="Add a key" onClose={close} submit={{ name: 'Add', run: change.mutate }} change={change}>
      <label className="field">
        Name
        <input name="name" required maxLength={64} spellCheck={false} autoComplete="off" />
      </label>
      <label className="field">
        Team
        <select name="team" defaultValue={team}>
          {teams.map(({ name }) => (
            <option key={name}>{name}</option>
          ))}
        </select>
      </label>
      <label className="check">
        <input type="checkbox" name="readOnly" /> Read-only
      </label>
    </Dialog>
  );
}

const revoke = ({ name }: KeyView): ReactNode => (
  <Confirm name="Revoke" subject={name} change={(api) => api.fetch(route`/keys/${name}`, { method: 'DELETE' })}>
    It stops working within seconds. Its sandboxes keep running, and the access tokens that it has fetched stay valid.
  </Confirm>
);

export function Keys(): ReactNode {
  const result = useGet('/keys', KeyList, { mode: 'live' });
  const add = (
    <Opener name="Add a key" className="primary">
      {(close) => <KeyDialog close={close} />}
    </Opener>
  );
  return (
    <Screen title="Keys" actions={add}>
      <Card>
        <Loaded result={result}>
          {(keys) =>
            keys.length === 0 ? (
              <Empty title="There is only the root key" command="aenv key add ci">
                Give each person and program a key of their own, so that you can revoke it.
              </Empty>
            ) : (
              <Table
                label="Keys"
                rows={keys}
                keyOf={({ name }) => name}
                columns={[
                  { name: 'Name', kind: 'wide', cell: ({ name }) => <strong>{name}</strong> },
                  { name: 'Key', cell: ({ hint }) => <code>{hint}…</code> },
                  { name: 'Team', cell: ({ team }) => team },
                  {
                    name: 'Access',
                    cell: ({ readOnly }) =>
                      readOnly ? <Badge tone="plain">read-only</Badge> : <Badge tone="info">full</Badge>,
                  },
                  { name: 'Added', cell: ({ createdAt }) => <Time at={createdAt} /> },
                  { name: 'Actions', kind: 'actions', cell: revoke },
                ]}
              />
            )
          }
        </Loaded>
      </Card>
    </Screen>
  );
}
