import type { ErrorKind } from '../errors.ts';
import type { Vmm } from '../machine.ts';
import type { SnapshotRef } from '../manifest.ts';
import type { HostRecord, OfferRequest } from './host.ts';
import type { StartRequest } from './requests.ts';

/** What a machine needs of a host. */
export interface Need {
  resources: OfferRequest['resources'];
  /** Without it, any host with room will do. */
  snapshot?: SnapshotRef;
  /** The machine boots, so any VMM will do. */
  boot?: boolean;
  /** The host must serve volumes. */
  volumes?: boolean;
  /** The host must have an extension, since the sandbox has parameters for one. */
  hooks?: boolean;
  /** This VMM must be able to restore what the host saves. */
  vmm?: Vmm;
  /** Chosen whenever it has room, because the machine's pages are there. */
  prefer?: string;
  /** The host that the machine is leaving. The next one must be able to restore what that one saves. */
  leaving?: string;
  /** The sandbox, if it has run before. One that is `waking` is listed as running, and so waits longer for room. */
  sandbox?: OfferRequest['sandbox'];
}

export type Features = Pick<Need, 'volumes' | 'hooks'>;

export const featuresOf = ({
  volumeMounts,
  sealedParams,
}: Pick<StartRequest, 'volumeMounts' | 'sealedParams'>): Features => ({
  volumes: volumeMounts && true,
  hooks: sealedParams !== undefined || undefined,
});

/** The setting that this host lacks for such a sandbox. */
export function lackOf(host: HostRecord, { volumes, hooks }: Features): string | undefined {
  if (volumes && host.volumesId === undefined) return 'AENV_VOLUMES_DIR';
  return hooks && !host.hasHooks ? 'AENV_CUSTOM_EXTENSION_URL' : undefined;
}

/** `hope` says what waiting might bring. */
export interface NoHost {
  kind: ErrorKind;
  message: string;
  hope?: 'room' | 'durability';
}

export type Placed = { host: string } | NoHost;

export const noRoomMessage = (reason: string): string => `No host has room (${reason}); try again shortly.`;
