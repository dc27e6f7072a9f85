import type { Readable } from 'node:stream';
import type { VolumeEntry, VolumeMount, VolumeUsage } from '../../domain/volumes.ts';

export type Attributes = Partial<Pick<VolumeEntry, 'uid' | 'gid' | 'mode'>>;

/** With `force`, missing parents are made, a file is replaced, and a folder that exists is left as it is. */
export type Creation = Attributes & { force?: boolean };

/** The volumes' folders. Each call is safe to repeat, and all hosts that share the folder see its effect. */
export interface VolumeFolders {
  create(id: string, limitBytes: number): Promise<void>;
  setLimit(id: string, limitBytes: number): Promise<void>;
  /** Its files are out of reach when this returns, and their room comes back later. */
  remove(id: string): Promise<void>;
  /** Undefined if there is no such volume. */
  usage(id: string): Promise<VolumeUsage | undefined>;
  /** In the order of their ids. */
  list(page: { after?: string; limit: number }): Promise<VolumeUsage[]>;
}

/** What E2B's content routes do. No path or link leads out of the volume. */
export interface VolumeFiles {
  stat(id: string, path: string): Promise<VolumeEntry>;
  change(id: string, path: string, attributes: Attributes): Promise<VolumeEntry>;
  /** With all that is below it. */
  remove(id: string, path: string): Promise<void>;
  /** Each folder comes before its children. */
  list(id: string, path: string, depth: number): Promise<VolumeEntry[]>;
  makeFolder(id: string, path: string, creation: Creation): Promise<VolumeEntry>;
  read(id: string, path: string): Promise<{ size: number; content: Readable }>;
  /** The file is synced when this returns. After a failure, what was there before stays. */
  write(id: string, path: string, content: Readable, creation: Creation): Promise<VolumeEntry>;
}

/** Which guest may reach which volume over NFS. A guest is known by the address that its connections come from. */
export interface VolumeExports {
  /** Of NFS and its mount protocol alike. A volume's export is `/<id>`. */
  readonly port: number;
  /** Replaces what that address had. */
  grant(address: string, mounts: Pick<VolumeMount, 'volumeId' | 'readOnly'>[]): Promise<void>;
  /** Also ends its connections, since the address goes to another guest next. */
  revoke(address: string): Promise<void>;
}

export interface VolumeService {
  /** Of the folder that holds the volumes. */
  readonly folderId: string;
  folders: VolumeFolders;
  files: VolumeFiles;
  exports: VolumeExports;
  /** Until `signal` aborts, that guest's calls wait. Resolves once it has the replies to those that were run. */
  hold(address: string, signal: AbortSignal): Promise<void>;
}
