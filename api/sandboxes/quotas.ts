import { randomUUID } from 'node:crypto';
import type { Claim, Reservations, TeamLoad } from '../../db/reservations.ts';
import { AenvError } from '../../domain/errors.ts';
import type { Size } from '../../domain/machine.ts';
import type { Team } from '../../domain/teams.ts';
import type { Indexer } from '../../fleet/indexer.ts';
import { inParallel } from '../../util/streams.ts';

export const RENEW_MS = 3_000;
const LEASE_MS = 5 * RENEW_MS;

const LIMITS = [
  { quota: 'maxSandboxes', of: 'sandboxes', flag: 'max-sandboxes', unit: 'running sandboxes' },
  { quota: 'maxCpus', of: 'cpus', flag: 'max-cpus', unit: 'CPUs' },
  { quota: 'maxMemoryMB', of: 'memoryMiB', flag: 'max-memory', unit: 'MiB of memory' },
] as const;

export const limitsSandboxes = ({ quotas }: Team): boolean => LIMITS.some(({ quota }) => quotas[quota] !== undefined);

/** The TTL that a call asks for, or else the usual one as far as the team's quota allows. */
export function ttlFor({ name, quotas }: Team, asked: number | null | undefined, usual = 0): number {
  const { maxTtlSeconds: limit = Infinity } = quotas;
  if ((asked ?? 0) <= limit) return asked ?? Math.min(usual, limit);
  throw new AenvError(
    'invalid',
    `timeout: ${asked} s is more than the ${limit} s that team ${name} may ask for (max-ttl).`,
  );
}

/** No wait would help such a request, so it gets a 400. */
export function requireFit({ name, quotas: { maxCpus = Infinity, maxMemoryMB = Infinity } }: Team, claim: Size): void {
  const tooLarge = (field: string, asked: number, limit: number, flag: string): AenvError =>
    new AenvError(
      'invalid',
      `${field}: ${asked} is more than the ${limit} that team ${name} may use in all (${flag}).`,
    );
  if (claim.cpuCount > maxCpus) throw tooLarge('cpuCount', claim.cpuCount, maxCpus, 'max-cpus');
  if (claim.memoryMiB > maxMemoryMB) throw tooLarge('memoryMB', claim.memoryMiB, maxMemoryMB, 'max-memory');
}

/** A team that is over a lowered quota keeps what runs, and may still connect to it. */
function requireRoom(team: Team, claims: Claim[], before: TeamLoad, after: TeamLoad): void {
  if (LIMITS.some(({ of }) => after[of] > before[of])) for (const claim of claims) requireFit(team, claim);
  for (const { quota, of, flag, unit } of LIMITS) {
    const limit = team.quotas[quota] ?? Infinity;
    if (after[of] <= Math.max(limit, before[of])) continue;
    const use = `it has ${before[of]}, and this needs ${after[of] - before[of]} more`;
    throw new AenvError(
      'exhausted',
      `Team ${team.name} may have ${limit} ${unit} (${flag}): ${use}. Kill or pause a sandbox.`,
    );
  }
}

export interface SandboxQuotasOptions {
  reservations: Reservations;
  indexer: Pick<Indexer, 'describe' | 'refresh'>;
}

/** Holds teams to their quotas of sandboxes, CPUs and memory. One that has none of them costs nothing. */
export class SandboxQuotas {
  readonly #options: SandboxQuotasOptions;
  readonly #held = new Set<string>();

  constructor(options: SandboxQuotasOptions) {
    this.#options = options;
  }

  loadOf({ id }: Team): Promise<TeamLoad> {
    return this.#options.reservations.loadOf(id);
  }

  /** Fails if the team has as many sandboxes as it may. It keeps no room. */
  async requireAnyRoom(team: Team): Promise<void> {
    const load = await this.loadOf(team);
    requireRoom(team, [], load, { ...load, sandboxes: load.sandboxes + 1 });
  }

  /** Keeps room for these sandboxes while `start` runs. Unless `isIndexed` doubts its result, the index then has each that runs. */
  async reserving<T>(
    team: Team,
    claims: Claim[],
    start: () => Promise<T>,
    isIndexed: (result: T) => boolean = () => true,
  ): Promise<T> {
    if (!limitsSandboxes(team) || claims.length === 0) return start();
    const { reservations } = this.#options;
    const id = randomUUID();
    await reservations.add({ id, teamId: team.id, claims, expiresAt: Date.now() + LEASE_MS }, (before, after) =>
      requireRoom(team, claims, before, after),
    );
    this.#held.add(id);
    let isSure = false;
    try {
      const started = await start();
      isSure = isIndexed(started);
      return started;
    } finally {
      this.#held.delete(id);
      const released = isSure ? reservations.remove(id) : inParallel(claims, (claim) => this.#settle(id, claim.id));
      // What cannot be given back now expires.
      await released.catch(() => undefined);
    }
  }

  /** Renews this API server's reservations, and settles those of one that has died. Call it every `RENEW_MS`. */
  async tend(now = Date.now()): Promise<void> {
    const { reservations } = this.#options;
    await reservations.renew([...this.#held], now + LEASE_MS);
    await inParallel(await reservations.expired(now), ({ id, sandbox_id }) => this.#settle(id, sandbox_id));
  }

  /** A call that has failed, or whose API server has, may have started the sandbox all the same. */
  async #settle(id: string, sandboxId: string): Promise<void> {
    const { indexer, reservations } = this.#options;
    const state = (await indexer.describe(sandboxId))?.status.state;
    if (state === 'starting' || state === 'resuming') return;
    if (state) await indexer.refresh(sandboxId);
    await reservations.remove(id, sandboxId);
  }
}
