import { setTimeout as sleep } from 'node:timers/promises';
import { type Admission, Admissions } from '../../domain/builds/admissions.ts';
import { AenvError } from '../../domain/errors.ts';
import { FORMAT } from '../../domain/record.ts';
import type { Team } from '../../domain/teams.ts';
import { keys } from '../../store/keys.ts';
import type { ObjectStore } from '../../store/object-store.ts';
import { getRecord, updateRecord } from '../../store/records.ts';
import { KeyedMutex } from '../../util/keyed-mutex.ts';
import { inParallel } from '../../util/streams.ts';

const FIRST_REVIEW_AT = 16;
const REMOVAL_POLL_MS = 50;
const REMOVAL_POLLS = 60;

function requireSlot({ name, quotas: { maxBuilds = Infinity } }: Team, running: Admission[], wanted?: string): void {
  const slots = new Set(running.map(({ slot }) => slot));
  if (slots.size < maxBuilds || (wanted !== undefined && slots.has(wanted))) return;
  const remedy = maxBuilds === 0 ? 'Ask the operator for more.' : 'Try again when one has ended.';
  throw new AenvError(
    'exhausted',
    `Team ${name} may run ${maxBuilds} builds at once (max-builds), and has ${slots.size}. ${remedy}`,
  );
}

/**
 * Holds teams to `maxBuilds`. Each has one record of the builds that were let in, and API servers that race take turns by
 * its version. Nothing ever gives a place back, so no crash can fail to: whoever needs one asks which builds still run.
 */
export class BuildQuota {
  readonly #store: ObjectStore;
  readonly #isRunning: (admission: Admission) => Promise<boolean>;
  readonly #turns = new KeyedMutex();

  /** Once `isRunning` has said no, that build must never run. */
  constructor(store: ObjectStore, isRunning: (admission: Admission) => Promise<boolean>) {
    this.#store = store;
    this.#isRunning = isRunning;
  }

  /** Safe to repeat. It also notes the builds of a team without the quota, which may get one while they run. */
  async admit(team: Team, buildId: string, slot = buildId): Promise<void> {
    for (let polls = 0; polls < REMOVAL_POLLS; polls++) {
      if (await this.#turns.run(team.id, () => this.#add(team, { buildId, slot }))) return;
      await sleep(REMOVAL_POLL_MS);
    }
    throw new AenvError('unavailable', "The collector is removing the team's list of builds; try again shortly.");
  }

  /** Fails as `admit` would now, but keeps no place. */
  async requireRoom(team: Team): Promise<void> {
    if (team.quotas.maxBuilds !== undefined) requireSlot(team, await this.running(team.id));
  }

  async running(teamId: string): Promise<Admission[]> {
    return this.#runningAmong((await getRecord(this.#store, keys.runningBuilds(teamId), Admissions))?.builds ?? []);
  }

  /** Writes nothing while the collector is removing the record. */
  #add(team: Team, { buildId, slot }: Omit<Admission, 'admittedAt'>): Promise<object | undefined> {
    const { maxBuilds = Infinity } = team.quotas;
    return updateRecord(this.#store, keys.runningBuilds(team.id), Admissions, async (current) => {
      if (Date.now() < (current?.removingUntil ?? 0)) return undefined;
      let { builds = [], reviewAt = FIRST_REVIEW_AT } = current ?? {};
      if (builds.length >= Math.min(maxBuilds, reviewAt)) {
        builds = await this.#runningAmong(builds);
        reviewAt = FIRST_REVIEW_AT + 2 * builds.length;
      }
      requireSlot(team, builds, slot);
      const others = builds.filter((other) => other.buildId !== buildId);
      return { format: FORMAT, builds: [...others, { buildId, slot, admittedAt: Date.now() }], reviewAt };
    });
  }

  async #runningAmong(builds: Admission[]): Promise<Admission[]> {
    return (await inParallel(builds, async (build) => ((await this.#isRunning(build)) ? [build] : []))).flat();
  }
}
