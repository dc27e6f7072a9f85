import { LRUCache } from 'lru-cache';
import type { SandboxIndex } from '../../db/sandboxes.ts';
import { AenvError } from '../../domain/errors.ts';
import { isId } from '../../domain/names.ts';
import { CLIENT_STATE, type Sandbox } from '../../domain/sandbox.ts';
import { teamIdOf } from '../../domain/teams.ts';
import type { Indexer } from '../../fleet/indexer.ts';

const MAX_KNOWN_OWNERS = 100_000;

export const sandboxNotFound = (id: string): AenvError =>
  new AenvError('not-found', `Sandbox ${id.slice(0, 64)} was not found.`);

export interface ReadOptions {
  index: SandboxIndex;
  indexer: Indexer;
}

/** Reads one sandbox. The index has every call that was answered, by any API server. */
export class SandboxReads {
  readonly #options: ReadOptions;
  /** No id ever passes to another team, since one that an idempotency key gives follows from the team too. */
  protected readonly owners = new LRUCache<string, string>({ max: MAX_KNOWN_OWNERS });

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

  /** The team that owns it, in any state. */
  async teamIdOf(id: string): Promise<string | undefined> {
    const { index, indexer } = this.#options;
    if (!isId(id) || this.owners.has(id)) return this.owners.get(id);
    // The index lacks a sandbox that is starting, and a kill must work while the database is down.
    const sandbox = await index.find(id).then(
      (found) => found ?? indexer.describe(id).catch(() => undefined),
      () => indexer.describe(id),
    );
    if (sandbox) this.owners.set(id, teamIdOf(sandbox.facts));
    return this.owners.get(id);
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
