import type { ErrorKind } from '../errors.ts';
import type { Vmm } from '../machine.ts';
import type { SnapshotRef } from '../manifest.ts';
import type { HostRecord, OfferRequest } from './host.ts';

/** What a machine needs of a host. */
export interface Need {
  resources: OfferRequest['resources'];
  /** Without it, any host with room will do. */
  snapshot?: SnapshotRef;
  /** The machine boots, so any VMM will do. */
  boot?: boolean;
  /** The host must serve volumes. */
  volumes?: boolean;
  /** This VMM must be able to restore what the host saves. */
  vmm?: Vmm;
  /** Chosen whenever it has room, because the machine's pages are there. */
  prefer?: string;
  /** The host that the machine is leaving. The next one must be able to restore what that one saves. */
  leaving?: string;
  /** The sandbox, if it has run before. One that is `waking` is listed as running, and so waits longer for room. */
  sandbox?: OfferRequest['sandbox'];
}

export const serves = (host: HostRecord, { volumes }: Pick<Need, 'volumes'>): boolean =>
  !volumes || host.volumesId !== undefined;

/** `hope` says what waiting might bring. */
export interface NoHost {
  kind: ErrorKind;
  message: string;
  hope?: 'room' | 'durability';
}

export type Placed = { host: string } | NoHost;

export const noRoomMessage = (reason: string): string => `No host has room (${reason}); try again shortly.`;
