import { refusalOf, type SandboxRequest } from '../../fleet/relay/access.ts';
import type { RunningSandbox } from '../../host/sandboxes/running.ts';
import type { Supervisor } from '../../host/sandboxes/supervisor.ts';
import { messageOf } from '../../util/errors.ts';
import type { Membership } from '../membership.ts';

/** What decides whether a request gets to a sandbox. */
export interface Knock extends SandboxRequest {
  id: string;
  port: number;
}

export type Denial = { denied: 'absent' } | { denied: 'unavailable' | 'forbidden'; message: string };

/** The request counts as the sandbox's traffic until `leave` is called. */
export interface Entry<Sandbox> {
  sandbox: Sandbox;
  leave: () => void;
}

export type Gate<Sandbox> = (knock: Knock) => Promise<Entry<Sandbox> | Denial>;

/** Lets requests in for as long as the host holds its lease. */
export const gateOf =
  (supervisor: Pick<Supervisor, 'find'>, membership: Pick<Membership, 'require'>): Gate<RunningSandbox> =>
  async (knock) => {
    try {
      await membership.require();
    } catch (error) {
      return { denied: 'unavailable', message: messageOf(error) };
    }
    const sandbox = supervisor.find(knock.id);
    if (!sandbox) return { denied: 'absent' };
    const message = refusalOf(knock, knock.port, sandbox);
    // Not as traffic, or anybody could keep a sandbox from being suspended.
    if (message !== undefined) return { denied: 'forbidden', message };
    const leave = sandbox.traffic.begin();
    await sandbox.trusted;
    return { sandbox, leave };
  };
