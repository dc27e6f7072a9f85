import type { ReactNode } from 'react';
import type { Call } from '../api/client.ts';
import { useChange } from '../api/hooks.ts';
import { Problem } from './states.tsx';

/** A link cannot send the key, so the answer is fetched and then handed to the browser. */
export function Download({
  name,
  path,
  call,
  children,
}: {
  name: string;
  path: string;
  call: Call;
  children: string;
}): ReactNode {
  const download = useChange(async (api) => {
    // With its own type, a guest's file could be opened as a page of this origin.
    const blob = new Blob([await (await api.fetch(path, call)).blob()], { type: 'application/octet-stream' });
    const href = URL.createObjectURL(blob);
    Object.assign(document.createElement('a'), { href, download: name }).click();
    URL.revokeObjectURL(href);
  });
  return (
    <>
      <button aria-disabled={download.isPending} onClick={() => download.isPending || download.mutate()}>
        {download.isPending && <span className="spinner" />}
        {children}
      </button>
      <Problem error={download.error} />
    </>
  );
}
