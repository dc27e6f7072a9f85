import type { ReactNode } from 'react';
import { route } from '../api/client.ts';
import { useChange } from '../api/hooks.ts';
import { useSession } from '../session/context.ts';
import { Problem } from '../ui/states.tsx';

export function RetryUpload({ id, team }: { id: string; team?: string }): ReactNode {
  const retry = useChange((api) => api.fetch(route`/snapshots/${id}/retry`, { method: 'POST', team }));
  if (useSession().identity.readOnly) return null;
  return (
    <>
      <button
        aria-label={`Retry ${id}`}
        aria-disabled={retry.isPending}
        onClick={() => retry.isPending || retry.mutate()}
      >
        Retry
      </button>
      <Problem error={retry.error} />
    </>
  );
}
