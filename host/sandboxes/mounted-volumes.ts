import { isWithin } from '../../domain/drives.ts';
import { AenvError } from '../../domain/errors.ts';
import type { VolumeMount } from '../../domain/volumes.ts';
import { messageOf } from '../../util/errors.ts';
import type { AgentClient } from '../agent/client.ts';
import { isAgentError } from '../agent/errors.ts';
import type { VolumeService } from '../volumes/service.ts';

const MOUNT_TIMEOUT_MS = 45_000;

const isSame = (a: VolumeMount, b: VolumeMount): boolean =>
  a.volumeId === b.volumeId && a.path === b.path && Boolean(a.readOnly) === Boolean(b.readOnly);

/** A folder comes before those in it. */
const inOrder = (mounts: VolumeMount[]): VolumeMount[] => mounts.toSorted((a, b) => a.path.length - b.path.length);

function mountFailure({ name, path }: VolumeMount, cause: unknown): AenvError {
  const failed = `volumeMounts: ${name} was not mounted at ${path}`;
  if (isAgentError(cause, 'unsupported')) {
    const remedy = 'build the template again, or for a snapshot take one with memory: false';
    return new AenvError('unsupported', `${failed}: the guest's agent is older than volumes; ${remedy}.`, { cause });
  }
  const kind = cause instanceof AenvError && cause.kind === 'invalid' ? 'invalid' : 'failed';
  return new AenvError(kind, `${failed}: ${messageOf(cause)}`, { cause });
}

export interface MountedVolumesOptions {
  server: VolumeService | undefined;
  /** Where the guest's connections come from. */
  address: string;
  agent: AgentClient;
  mounts: VolumeMount[];
}

/** One machine's volumes: what the server lets it reach, and what its kernel has mounted. */
export class MountedVolumes {
  readonly #options: MountedVolumesOptions;
  #held: AbortController | undefined;

  constructor(options: MountedVolumesOptions) {
    this.#options = options;
  }

  /** Await it before the CPUs run. With no mounts, the server then refuses the files that the guest still has open. */
  async grant(): Promise<void> {
    const { server, address, mounts } = this.#options;
    if (server) return server.exports.grant(address, mounts);
    // The kind sends the workflow to placement again.
    if (mounts.length > 0) throw new AenvError('exhausted', 'This host serves no volumes; it needs AENV_VOLUMES_DIR.');
  }

  /** Leaves the guest with these mounts and no others. `restored` are those in the memory that it started from. */
  async mount(restored: VolumeMount[], signal: AbortSignal): Promise<void> {
    const { agent, mounts } = this.#options;
    const until = AbortSignal.any([signal, AbortSignal.timeout(MOUNT_TIMEOUT_MS)]);
    const isIn = (list: VolumeMount[], mount: VolumeMount): boolean => list.some((other) => isSame(other, mount));
    // What is inside a mount that comes or goes would be hidden by it, or go with it.
    const changed = [...restored, ...mounts].filter((mount) => !isIn(restored, mount) || !isIn(mounts, mount));
    const isAffected = ({ path }: VolumeMount): boolean => changed.some((other) => isWithin(path, other.path));
    const leaving = restored.filter(isAffected).map(({ path }) => path);
    // The others go with these, and the server may refuse to lead the way to them.
    const outermost = leaving.filter((path) => !leaving.some((other) => other !== path && isWithin(path, other)));
    if (outermost.length > 0) await agent.volumes.unmount(outermost, until);
    for (const mount of inOrder(mounts.filter(isAffected))) {
      await agent.volumes.mount(mount, until).catch((cause: unknown) => {
        signal.throwIfAborted();
        throw mountFailure(mount, cause);
      });
    }
    // A call that waited for its answer at the capture learns only from new traffic that its connection has gone.
    if (!restored.every(isAffected)) this.flush().catch(() => undefined);
  }

  /** Each start from a snapshot would otherwise write what was in its cache again, over whatever is there by then. */
  async flush(signal?: AbortSignal): Promise<void> {
    const { agent, mounts } = this.#options;
    const paths = mounts.map(({ path }) => path);
    if (paths.length > 0) await agent.volumes.flush(paths, signal);
  }

  /**
   * For a machine that is about to be saved and ended. Its next connection sends each call that has no reply again, so
   * none may have been run. `release` undoes it.
   */
  async hold(): Promise<void> {
    const { server, address } = this.#options;
    this.#held ??= new AbortController();
    await server?.hold(address, this.#held.signal);
  }

  release(): void {
    this.#held?.abort();
    this.#held = undefined;
  }

  async revoke(): Promise<void> {
    const { server, address } = this.#options;
    await server?.exports.revoke(address).finally(() => this.release());
  }
}
