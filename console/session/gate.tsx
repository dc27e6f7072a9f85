import { QueryClient, QueryClientProvider, useQuery } from '@tanstack/react-query';
import { type ReactNode, useLayoutEffect, useMemo, useState } from 'react';
import { useLocation } from 'react-router';
import { Identity } from '../../domain/api-keys.ts';
import { Api } from '../api/client.ts';
import { Loaded } from '../ui/states.tsx';
import { SessionContext } from './context.ts';
import { forgetKey, keepKey, keptKey } from './kept-key.ts';
import { isPlausible, SignIn } from './sign-in.tsx';

// The API may be on this machine, so it is worth a call while the browser is offline.
const DEFAULTS = { queries: { retry: false, networkMode: 'always' }, mutations: { networkMode: 'always' } } as const;

function SignedIn({ api, signOut, children }: { api: Api; signOut: () => void; children: ReactNode }): ReactNode {
  const result = useQuery({ queryKey: ['whoami'], queryFn: ({ signal }) => api.json('/whoami', Identity, { signal }) });
  const identity = result.data;
  const session = useMemo(() => identity && { api, identity, signOut }, [api, identity, signOut]);
  if (session) return <SessionContext value={session}>{children}</SessionContext>;
  return (
    <main className="gate">
      <Loaded result={result}>{() => null}</Loaded>
    </main>
  );
}

/** Asks for a key, at whatever address was opened. Each key has a cache of its own. */
export function SessionGate({ children }: { children: ReactNode }): ReactNode {
  const [state, setState] = useState<{ key?: string; notice?: string }>(() => ({ key: [keptKey()].find(isPlausible) }));
  const { key } = state;
  const location = useLocation();
  useLayoutEffect(() => {
    if (key !== undefined) keepKey(key);
  }, [key, location]);

  const session = useMemo(() => {
    if (key === undefined) return undefined;
    function end(notice?: string): void {
      forgetKey();
      setState({ notice });
    }
    return {
      api: new Api(key, () => end('The server no longer takes that key. Sign in again.')),
      client: new QueryClient({ defaultOptions: DEFAULTS }),
      signOut: () => end(),
    };
  }, [key]);

  if (!session) return <SignIn notice={state.notice} onKey={(given) => setState({ key: given })} />;
  return (
    <QueryClientProvider client={session.client}>
      <SignedIn api={session.api} signOut={session.signOut}>
        {children}
      </SignedIn>
    </QueryClientProvider>
  );
}
