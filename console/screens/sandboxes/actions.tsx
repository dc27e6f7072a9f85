import { type ReactNode, useState } from 'react';
import { route } from '../../api/client.ts';
import { useChange } from '../../api/hooks.ts';
import type { Listed } from '../../api/schemas.ts';
import { useSession } from '../../session/context.ts';
import { Confirm } from '../../ui/confirm.tsx';
import { Dialog } from '../../ui/dialog.tsx';

export const RESUME_WARNING =
  'A resume gives it a timeout of up to 5 minutes. It is killed then, unless it is paused again.';

/** A resume would start the clock on a sandbox that is otherwise kept. */
export const resumeEndsInKill = ({ state, lifecycle }: Listed): boolean =>
  state === 'paused' && lifecycle.onTimeout === 'kill';

/** Pause or resume, and kill, as far as the state and the key allow. */
export function SandboxActions(sandbox: Listed): ReactNode {
  const { sandboxID: id, state } = sandbox;
  const [isAsking, setAsking] = useState(false);
  const [verb, path] =
    state === 'paused' ? ['Resume', route`/sandboxes/${id}/resume`] : ['Pause', route`/sandboxes/${id}/pause`];
  const change = useChange((api) => api.fetch(path, { method: 'POST', body: {} }));
  if (useSession().identity.readOnly || state === 'ended') return null;
  function run(): void {
    setAsking(false);
    change.mutate();
  }
  return (
    <div className="row end">
      <button
        aria-label={`${verb} ${id}`}
        aria-disabled={change.isPending}
        onClick={() => change.isPending || (resumeEndsInKill(sandbox) ? setAsking(true) : run())}
      >
        {change.isPending && <span className="spinner" />}
        {verb}
      </button>
      <Confirm name="Kill" subject={id} change={(api) => api.fetch(route`/sandboxes/${id}`, { method: 'DELETE' })}>
        It ends for good. Its steps stay on record.
      </Confirm>
      {isAsking && state === 'paused' && (
        <Dialog title={`Resume ${id}?`} onClose={() => setAsking(false)} submit={{ name: 'Resume', run }}>
          <p>{RESUME_WARNING}</p>
        </Dialog>
      )}
      {change.error && (
        <Dialog title="That did not work" onClose={change.reset} change={change}>
          {null}
        </Dialog>
      )}
    </div>
  );
}
