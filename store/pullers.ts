import { KeysRecord } from '../domain/api-keys.ts';
import { DEFAULT_TEAM, type Owned, type Puller, type Team, teamIdOf } from '../domain/teams.ts';
import { keys } from './keys.ts';
import type { ObjectStore } from './object-store.ts';
import { getRecord } from './records.ts';

const RECENT_MS = 5_000;

function pullerIn(teams: Team[], owned: Owned): Puller {
  // Other teams may have built on a public template of one that has been removed.
  const removed = { name: teamIdOf(owned), hostLogins: false, privateRegistries: false };
  const { name, hostLogins, privateRegistries } = teams.find(({ id }) => id === teamIdOf(owned)) ?? removed;
  return { name, hostLogins, privateRegistries };
}

/** Tells a host what a team's pulls may use. No plan or layer has a copy, so the operator's change holds for all. */
export class Pullers {
  readonly #store: ObjectStore;
  #teams: Team[] | undefined;
  #dueAt = 0;

  constructor(store: ObjectStore) {
    this.#store = store;
  }

  async now(owned: Owned): Promise<Puller> {
    this.#dueAt = performance.now() + RECENT_MS;
    this.#teams = (await getRecord(this.#store, keys.apiKeys, KeysRecord))?.teams ?? [DEFAULT_TEAM];
    return pullerIn(this.#teams, owned);
  }

  /** For a guest's reads, which are many, and must go on while the store is down. */
  async recent(owned: Owned): Promise<Puller> {
    if (!this.#teams) return this.now(owned);
    const last = pullerIn(this.#teams, owned);
    return performance.now() < this.#dueAt ? last : this.now(owned).catch(() => last);
  }
}
