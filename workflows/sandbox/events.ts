import type { LifecycleEvent } from '../../domain/events.ts';
import { CLIENT_STATE, type SandboxStatus } from '../../domain/sandbox.ts';

/** What a change says of itself, where the states before and after do not show it. */
export type Occasion = Pick<LifecycleEvent, 'type' | 'changed'>;

function occasionOf(before: SandboxStatus, { state }: SandboxStatus): (Occasion & { endsRun?: boolean }) | undefined {
  const [was, is] = [CLIENT_STATE[before.state], CLIENT_STATE[state]];
  if (state === 'ended') return { type: 'killed', endsRun: was === 'running' || undefined };
  if (was === is) return undefined;
  if (is === 'paused') return { type: 'paused', endsRun: true };
  return { type: was === 'paused' ? 'resumed' : 'created' };
}

/** The event of a change from one settled status to the next, if the sandbox's team can see any. */
export function eventOf(
  before: SandboxStatus,
  status: SandboxStatus,
  key: string | undefined,
  given?: Occasion,
): LifecycleEvent | undefined {
  const occasion = given ?? occasionOf(before, status);
  if (!occasion) return undefined;
  const { revision, runStartedAt, size, end } = status;
  const beginsRun = occasion.type === 'created' || occasion.type === 'resumed';
  return {
    ...occasion,
    at: (beginsRun ? runStartedAt : undefined) ?? new Date().toISOString(),
    key,
    revision,
    runStartedAt,
    size,
    end,
    egress: occasion.changed === 'egress' ? status.egress : undefined,
    endAt: occasion.changed === 'timeout' ? status.endAt : undefined,
  };
}
