import type { ReactNode } from 'react';
import { route } from '../../api/client.ts';
import { useChange } from '../../api/hooks.ts';
import type { Listed } from '../../api/schemas.ts';
import { useSession } from '../../session/context.ts';
import { Confirm } from '../../ui/confirm.tsx';
import { Dialog } from '../../ui/dialog.tsx';

/** Pause or resume, and kill, as far as the state and the key allow. */
export function SandboxActions({ sandboxID: id, state }: Pick<Listed, 'sandboxID' | 'state'>): ReactNode {
  const [verb, path] =
    state === 'paused' ? ['Resume', route`/sandboxes/${id}/resume`] : ['Pause', route`/sandboxes/${id}/pause`];
  const change = useChange((api) => api.fetch(path, { method: 'POST', body: {} }));
  if (useSession().identity.readOnly || state === 'ended') return null;
  return (
    <div className="row end">
      <button
        aria-label={`${verb} ${id}`}
        aria-disabled={change.isPending}
        onClick={() => change.isPending || change.mutate()}
      >
        {change.isPending && <span className="spinner" />}
        {verb}
      </button>
      <Confirm name="Kill" subject={id} change={(api) => api.fetch(route`/sandboxes/${id}`, { method: 'DELETE' })}>
        It ends for good. Its steps stay on record.
      </Confirm>
      {change.error && (
        <Dialog title="That did not work" onClose={change.reset} change={change}>
          {null}
        </Dialog>
      )}
    </div>
  );
}
