import { createContext, use } from 'react';
import type { Identity } from '../../domain/api-keys.ts';
import type { Api } from '../api/client.ts';

export interface Session {
  api: Api;
  identity: Identity;
  signOut: () => void;
}

export const SessionContext = createContext<Session | undefined>(undefined);

export function useSession(): Session {
  const session = use(SessionContext);
  if (!session) throw new Error('a screen is outside the session');
  return session;
}
