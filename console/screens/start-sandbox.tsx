import type { ReactNode } from 'react';
import { useNavigate } from 'react-router';
import { route } from '../api/client.ts';
import { useChange } from '../api/hooks.ts';
import { Connection } from '../api/schemas.ts';
import { useSession } from '../session/context.ts';
import { Dialog, Opener } from '../ui/dialog.tsx';

interface StartProps {
  /** The button's words. */
  name: string;
  /** A template, a snapshot or a checkpoint. */
  from: string;
  /** The team that the root key starts it for. */
  team?: string;
  primary?: boolean;
}

function StartDialog({ from, team, close }: Pick<StartProps, 'from' | 'team'> & { close: () => void }): ReactNode {
  const navigate = useNavigate();
  const change = useChange((api, fields: FormData) => {
    const metadata = fields.has('record') ? { 'aenv.checkpoints': 'true', 'aenv.recordOutput': 'true' } : {};
    const body = { templateID: from, autoPause: true, metadata, allow_internet_access: fields.has('internet') };
    return api.json('/v2/sandboxes', Connection, { method: 'POST', body, team });
  });
  const run = (fields: FormData): void =>
    change.mutate(fields, { onSuccess: ({ sandboxID }) => void navigate(route`/sandboxes/${sandboxID}/terminal`) });
  return (
    <Dialog title="Start a sandbox" onClose={close} submit={{ name: 'Start', run }} change={change}>
      <p>
        It has the files, processes and variables of <code>{from}</code>. It runs for 5 minutes, or for as long as its
        terminal is open, and then pauses.
      </p>
      <label className="check">
        <input type="checkbox" name="internet" /> Let it reach the internet
      </label>
      <label className="check">
        <input type="checkbox" name="record" defaultChecked /> Keep checkpoints and output
      </label>
    </Dialog>
  );
}

export function StartSandbox({ name, from, team, primary }: StartProps): ReactNode {
  if (useSession().identity.readOnly) return null;
  return (
    <Opener name={name} className={primary ? 'primary' : undefined}>
      {(close) => <StartDialog from={from} team={team} close={close} />}
    </Opener>
  );
}
