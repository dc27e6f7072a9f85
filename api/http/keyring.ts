import { hash, randomBytes, randomUUID } from 'node:crypto';
import { setTimeout as sleep } from 'node:timers/promises';
import type { Logger } from 'pino';
import { KeysRecord, type KeyView, type NewKey, ROOT_KEY, type StoredKey } from '../../domain/api-keys.ts';
import { AenvError } from '../../domain/errors.ts';
import { FORMAT } from '../../domain/record.ts';
import { type ClusterSecret, secretsMatch } from '../../domain/secrets.ts';
import { type Caller, DEFAULT_TEAM_ID, type Team, type TeamChange, teamIdOf } from '../../domain/teams.ts';
import { raiseFormat } from '../../store/fleet.ts';
import { keys } from '../../store/keys.ts';
import type { ObjectStore } from '../../store/object-store.ts';
import { getRecord, updateRecord } from '../../store/records.ts';
import {
  changed,
  findTeamIn,
  formatOf,
  keyViewOf,
  type Roster,
  rosterOf,
  teamIn,
  withKey,
  withoutKey,
  withoutTeam,
  withTeam,
  withTeamChanged,
} from './roster.ts';

export const REFRESH_MS = 2_000;
/** Older E2B SDKs refuse any other form. The last digits are a tag, which only this fleet can make of the first. */
const ISSUED_KEY = /^e2b_([0-9a-f]{32})([0-9a-f]{8})$/;
const HINT_LENGTH = 8;

export interface KeyringOptions {
  store: ObjectStore;
  secret: ClusterSecret;
  logger: Logger;
  /** The root key. */
  apiKey: string;
}

/** The API keys and their teams: the root key, and a copy of the store's record that is renewed on the side. */
export class Keyring {
  readonly #options: KeyringOptions;
  readonly #stopped = new AbortController();
  /** The hashes of keys that this fleet once made, and that a fresh read did not find. */
  readonly #revoked = new Set<string>();
  #byHash = new Map<string, StoredKey>();
  #teams: Team[] = [];
  #readsBegun = 0;
  #newestRead = 0;

  constructor(options: KeyringOptions) {
    this.#options = options;
    this.#hold(rosterOf(undefined));
  }

  /** Reads the keys, and keeps doing so until `stop`. */
  async start(): Promise<void> {
    await this.#read();
    void this.#keepReading();
  }

  stop(): void {
    this.#stopped.abort();
  }

  /** Who has this key, if it is valid. Only one that another API server may just have made costs a read of the store. */
  async callerOf(key: string): Promise<Caller | undefined> {
    if (secretsMatch(key, this.#options.apiKey)) {
      return { key: ROOT_KEY, team: await this.team(DEFAULT_TEAM_ID), readOnly: false, isRoot: true };
    }
    return this.#callerByHash(hash('sha256', key), () => this.#wasIssued(key));
  }

  /** Stands for the caller's key, and tells nothing of it. A new key of the same name has another. */
  keyIdOf({ key, isRoot }: Caller): string {
    // The root key may be short enough to be guessed from a plain hash.
    if (isRoot) return this.#rootKeyId;
    const stored = [...this.#byHash.values()].find(({ name }) => name === key);
    if (!stored) throw new AenvError('unauthenticated', `The key ${key} has been revoked.`);
    return stored.sha256;
  }

  /** Who has the key that `keyIdOf` gave this id for, if that key and that team are still there. */
  async callerOfKeyId(keyId: string, teamId: string): Promise<Caller | undefined> {
    if (keyId !== this.#rootKeyId) {
      const caller = await this.#callerByHash(keyId, () => true);
      return caller?.team.id === teamId ? caller : undefined;
    }
    const team = await this.findTeam(teamId);
    return team && { key: ROOT_KEY, team, readOnly: false, isRoot: true };
  }

  /** Whether any team has been added. */
  get hasTeams(): boolean {
    return this.#teams.length > 1;
  }

  /** Costs no read, and may lack a team that another API server added in the last seconds. */
  knownTeam(nameOrId: string): Team | undefined {
    return findTeamIn(this.#teams, nameOrId);
  }

  async findTeam(nameOrId: string): Promise<Team | undefined> {
    if (!this.knownTeam(nameOrId)) await this.#read();
    return this.knownTeam(nameOrId);
  }

  async team(nameOrId: string): Promise<Team> {
    return this.knownTeam(nameOrId) ?? teamIn(await this.#read(), nameOrId);
  }

  async teams(): Promise<Team[]> {
    return (await this.#read()).teams;
  }

  /** Whether `text` is or ever was a key of this fleet, even one that this API server has yet to hear of. */
  isOurs(text: string): boolean {
    return secretsMatch(text, this.#options.apiKey) || this.#wasIssued(text);
  }

  async list(): Promise<KeyView[]> {
    const roster = await this.#read();
    return roster.keys.map((key) => keyViewOf(roster, key));
  }

  async add(name: string, { team = DEFAULT_TEAM_ID, readOnly = false } = {}): Promise<NewKey> {
    const random = randomBytes(16).toString('hex');
    const key = `e2b_${random}${this.#tagOf(random)}`;
    const view = { name, hint: key.slice(0, HINT_LENGTH), createdAt: new Date().toISOString() };
    const stored = { ...view, sha256: hash('sha256', key), readOnly: readOnly || undefined };
    const after = await this.#change((roster) => withKey(roster, stored, team));
    return { ...view, team: teamIn(after, team).name, readOnly, key };
  }

  async revoke(name: string): Promise<void> {
    await this.#change((roster) => withoutKey(roster, name));
  }

  async addTeam(name: string, change: TeamChange = {}): Promise<Team> {
    const team = changed({ id: randomUUID(), name, quotas: {}, hostLogins: false, privateRegistries: false }, change);
    await this.#change((roster) => withTeam(roster, team));
    return team;
  }

  async changeTeam(nameOrId: string, change: TeamChange): Promise<Team> {
    return teamIn(await this.#change((roster) => withTeamChanged(roster, nameOrId, change)), nameOrId);
  }

  /** Its keys go with it. */
  async removeTeam(team: Team): Promise<void> {
    await this.#change((roster) => withoutTeam(roster, team));
  }

  get #rootKeyId(): string {
    return this.#options.secret.token('root-key', this.#options.apiKey);
  }

  async #callerByHash(sha256: string, wasIssued: () => boolean): Promise<Caller | undefined> {
    if (!this.#byHash.has(sha256) && !this.#revoked.has(sha256) && wasIssued()) {
      await this.#read();
      if (!this.#byHash.has(sha256)) this.#revoked.add(sha256);
    }
    const stored = this.#byHash.get(sha256);
    const team = stored && this.knownTeam(teamIdOf(stored));
    return team && { key: stored.name, team, readOnly: stored.readOnly ?? false, isRoot: false };
  }

  #tagOf(random: string): string {
    return this.#options.secret.token('api-key', random).slice(0, 8);
  }

  #wasIssued(text: string): boolean {
    const [, random, tag = ''] = ISSUED_KEY.exec(text) ?? [];
    return random !== undefined && secretsMatch(tag, this.#tagOf(random));
  }

  async #change(change: (roster: Roster) => Roster): Promise<Roster> {
    const { store } = this.#options;
    const written = await updateRecord(store, keys.apiKeys, KeysRecord, async (record) => {
      const roster = change(rosterOf(record));
      const format = formatOf(roster);
      if (format > (record?.format ?? FORMAT)) await raiseFormat(store, format);
      return { format, ...roster };
    });
    // The change is made, whether or not this API server sees it at once.
    await this.#read().catch(() => undefined);
    return rosterOf(written);
  }

  async #read(): Promise<Roster> {
    const turn = ++this.#readsBegun;
    const roster = rosterOf(await getRecord(this.#options.store, keys.apiKeys, KeysRecord));
    // A slow read must not bring back a key that a later one has found revoked.
    if (turn > this.#newestRead) {
      this.#newestRead = turn;
      this.#hold(roster);
    }
    return roster;
  }

  #hold({ keys: stored, teams }: Roster): void {
    this.#byHash = new Map(stored.map((key) => [key.sha256, key]));
    this.#teams = teams;
  }

  async #keepReading(): Promise<void> {
    const { signal } = this.#stopped;
    for (let isFailing = false; await sleep(REFRESH_MS, true, { signal, ref: false }).catch(() => false);) {
      try {
        await this.#read();
        isFailing = false;
      } catch (error) {
        if (!isFailing) this.#options.logger.warn({ err: error }, 'cannot read the API keys; the last ones hold');
        isFailing = true;
      }
    }
  }
}
