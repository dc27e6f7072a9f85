import type { SandboxIndex } from '../../db/sandboxes.ts';
import { AenvError } from '../../domain/errors.ts';
import { isId } from '../../domain/names.ts';
import { CLIENT_STATE, type Sandbox } from '../../domain/sandbox.ts';
import type { Indexer } from '../../fleet/indexer.ts';

export const sandboxNotFound = (id: string): AenvError =>
  new AenvError('not-found', `Sandbox ${id.slice(0, 64)} was not found.`);

export interface ReadOptions {
  index: SandboxIndex;
  indexer: Indexer;
}

/** Reads one sandbox. The index has every call that was answered, by any API server. */
export class SandboxReads {
  readonly #options: ReadOptions;

  constructor(options: ReadOptions) {
    this.#options = options;
  }

  /** A sandbox that clients can see. */
  async find(id: string): Promise<Sandbox | undefined> {
    const sandbox = isId(id) ? await this.#options.index.find(id) : undefined;
    return sandbox && CLIENT_STATE[sandbox.status.state] ? sandbox : undefined;
  }

  async get(id: string): Promise<Sandbox> {
    const sandbox = await this.find(id);
    if (!sandbox) throw sandboxNotFound(id);
    return sandbox;
  }

  /** In any state. Traffic must flow while the database is down, so Temporal is then asked instead. */
  async lookUp(id: string): Promise<Sandbox | undefined> {
    const { index, indexer } = this.#options;
    return isId(id) ? index.find(id).catch(() => indexer.describe(id)) : undefined;
  }

  /** Whether the sandbox exists, or did: `refused` if no host would take it, or only its record is left. */
  async standing(id: string): Promise<'new' | 'refused' | 'made'> {
    // Not from the index, which lacks a sandbox that is starting.
    const [sandbox, row] = await Promise.all([this.#options.indexer.describe(id), this.#options.index.find(id)]);
    if (!sandbox) return row ? 'refused' : 'new';
    const kind = sandbox.status.end?.kind;
    return kind === 'exhausted' || kind === 'unavailable' ? 'refused' : 'made';
  }
}
