import { setTimeout as sleep } from 'node:timers/promises';
import type { Logger } from 'pino';
import type { StoredBytes } from '../db/stored-objects.ts';
import { AenvError } from '../domain/errors.ts';
import type { Team } from '../domain/teams.ts';
import type { StorageMeter } from '../fleet/gc/meter.ts';
import { formatBytes } from '../util/format.ts';
import { SingleFlight } from '../util/single-flight.ts';
import type { VolumeMeter } from './volumes/meter.ts';

/** How long a call waits for a measurement, before it goes by the last figure. */
const WAIT_MS = 1_000;
/** A team with room is let through for so long without a query, and longer if it has so much that the query is slow. */
const TRUSTED_MS = 1_000;
const TRUSTED_FACTOR = 20;
/** Hosts store checkpoints without a word to any API server, so a busy team with a quota is measured this often. */
const STALE_MS = 15_000;
/** A measurement is followed by a rest of so many times its length, however often a team asks. */
const REST_FACTOR = 4;

interface Account {
  /** The last total. */
  bytes: number;
  trustedUntil: number;
  /** When the next measurement may begin, and when one is due. */
  restsUntil: number;
  staleAt: number;
  running?: Promise<void>;
  /** The one that has not begun, which all who ask meanwhile share. */
  next?: Promise<void>;
}

const briefly = (work: Promise<unknown>): Promise<unknown> =>
  Promise.race([work, sleep(WAIT_MS, undefined, { ref: false })]);

/** Each team's bytes in the store and in volumes, and its quota of them. */
export class TeamStorage {
  readonly meter: StorageMeter;
  readonly volumes: VolumeMeter;
  readonly #logger: Logger;
  readonly #accounts = new Map<string, Account>();
  readonly #reading = new SingleFlight<number>();
  #filling: Promise<void> | undefined;
  #isFilled = false;

  constructor(meter: StorageMeter, volumes: VolumeMeter, logger: Logger) {
    this.meter = meter;
    this.volumes = volumes;
    this.#logger = logger;
  }

  /** The rows of one team add up to its total. A single team is measured first, so its deletions show at once. */
  async usage(teamId?: string): Promise<StoredBytes[]> {
    await briefly(teamId === undefined ? this.#fill() : this.#measure(teamId));
    return this.meter.objects.usage(teamId);
  }

  /** Refuses a team that has used up its quota of stored bytes. One without that quota costs nothing. */
  async requireRoom({ id, name, quotas: { maxStoredBytes: limit } }: Team): Promise<void> {
    if (limit === undefined) return;
    const account = this.#accountOf(id);
    if (account.bytes < limit && performance.now() < account.trustedUntil) return;
    if (!this.#isFilled) await briefly(this.#fill());
    if ((await this.#reading.run(id, () => this.#read(id))) < limit) {
      if (performance.now() >= account.staleAt && !account.running) void this.#measure(id);
      return;
    }
    // Only a measurement takes off what the team has deleted.
    await briefly(this.#measure(id));
    // Not a read that began before it.
    const bytes = await this.#reading.run(`${id} measured`, () => this.#read(id));
    if (bytes < limit) return;
    throw new AenvError(
      'exhausted',
      `Team ${name} may store ${formatBytes(limit)} (max-stored), and has ${formatBytes(bytes)}. ` +
        'Delete a template, a snapshot or files in a volume, or kill a sandbox that is paused or has checkpoints.',
    );
  }

  /** For a team that has been removed. */
  async forget(teamId: string): Promise<void> {
    const { objects } = this.meter;
    this.#accounts.delete(teamId);
    await objects.remove(teamId, [...(await objects.all(teamId)).keys()], Number.MAX_SAFE_INTEGER);
  }

  #accountOf(teamId: string): Account {
    const account = this.#accounts.get(teamId) ?? { bytes: 0, trustedUntil: 0, restsUntil: 0, staleAt: 0 };
    this.#accounts.set(teamId, account);
    return account;
  }

  async #read(teamId: string): Promise<number> {
    const begunAt = performance.now();
    const bytes = await this.meter.objects.total(teamId);
    const trustedUntil = begunAt + TRUSTED_MS + TRUSTED_FACTOR * (performance.now() - begunAt);
    Object.assign(this.#accountOf(teamId), { bytes, trustedUntil });
    return bytes;
  }

  /** In a new database, no team's figure is right until the rows of `base` and of public templates are there. */
  #fill(): Promise<void> {
    return (this.#filling ??= this.meter.fill().then(
      () => void (this.#isFilled = true),
      (err: unknown) => {
        this.#filling = undefined;
        this.#logger.debug({ err }, 'could not measure the stored bytes');
      },
    ));
  }

  /** Resolves after a measurement that began after this call, even if that failed. */
  #measure(teamId: string): Promise<void> {
    const account = this.#accountOf(teamId);
    const measure = async (): Promise<void> => {
      const begunAt = performance.now();
      await this.meter.measure(teamId).catch((err: unknown) => {
        this.#logger.debug({ err, team: teamId }, 'could not measure the stored bytes');
      });
      // Second, since their limits depend on the rest.
      await this.volumes.measure(teamId);
      const now = performance.now();
      account.restsUntil = now + REST_FACTOR * (now - begunAt);
      account.staleAt = account.restsUntil + STALE_MS;
      account.running = undefined;
    };
    const inTurn = async (): Promise<void> => {
      await Promise.all([this.#fill(), account.running]);
      await sleep(Math.max(0, account.restsUntil - performance.now()), undefined, { ref: false });
      account.next = undefined;
      await (account.running = measure());
    };
    return (account.next ??= inTurn());
  }
}
