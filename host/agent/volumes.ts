import type { VolumeMount } from '../../domain/volumes.ts';
import { ask, Nothing, type OpenCall } from './call.ts';
import { isAgentError } from './errors.ts';

/** The guest's side of volumes. An agent from before them fails each call with the code `unsupported`. */
export class Volumes {
  readonly #open: OpenCall;

  constructor(open: OpenCall) {
    this.#open = open;
  }

  /** Does the slow part of a first mount, if this guest can. */
  async prepare(signal: AbortSignal): Promise<void> {
    await ask(this.#open, { prepareVolumes: {} }, Nothing, signal).catch((error: unknown) => {
      if (signal.aborted || isAgentError(error, 'disconnected')) throw error;
    });
  }

  async mount({ volumeId, path, readOnly = false }: VolumeMount, signal: AbortSignal): Promise<void> {
    await ask(this.#open, { mountVolume: { volumeId, path, readOnly } }, Nothing, signal);
  }

  async unmount(paths: string[], signal: AbortSignal): Promise<void> {
    await ask(this.#open, { unmountVolumes: { paths } }, Nothing, signal);
  }

  /** Sends the server all that is written only in the guest's cache. */
  async flush(paths: string[], signal?: AbortSignal): Promise<void> {
    await ask(this.#open, { flushVolumes: { paths } }, Nothing, signal);
  }
}
