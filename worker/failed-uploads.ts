import { type FailedUpload, MAX_REPORTED_FAILURES } from '../domain/hosts/host.ts';
import { messageOf } from '../util/errors.ts';

const MAX_ERROR_LENGTH = 1_000;

/** The uploads that this host has given up. A worker that starts tries them all again, so memory is enough. */
export class FailedUploads {
  readonly #failures = new Map<string, FailedUpload>();

  add(snapshotId: string, error: unknown): void {
    this.#failures.set(snapshotId, { snapshotId, error: messageOf(error).slice(0, MAX_ERROR_LENGTH), at: Date.now() });
  }

  delete(snapshotId: string): void {
    this.#failures.delete(snapshotId);
  }

  /** The oldest of them. It forgets those that are no longer among the host's snapshots that are not durable. */
  among(notDurable: string[]): FailedUpload[] {
    const held = new Set(notDurable);
    for (const id of this.#failures.keys()) if (!held.has(id)) this.#failures.delete(id);
    return [...this.#failures.values()].slice(0, MAX_REPORTED_FAILURES);
  }
}
