import { setTimeout as sleep } from 'node:timers/promises';
import { LRUCache } from 'lru-cache';
import { z } from 'zod';
import { AenvError } from '../domain/errors.ts';
import { derivedId, randomId } from '../domain/ids.ts';
import { FORMAT, Format } from '../domain/record.ts';
import type { ClusterSecret } from '../domain/secrets.ts';
import {
  MAX_SECRETS,
  MAX_TEAM_BYTES,
  metadataBytes,
  placeholderOf,
  RANDOMIZED_PREFIX,
  SECRET_ID_PREFIX,
  SecretView,
} from '../domain/team-secrets.ts';
import { KeyedMutex } from '../util/keyed-mutex.ts';
import { keys } from './keys.ts';
import type { ObjectStore } from './object-store.ts';
import { getRecord, updateRecord } from './records.ts';

/** A host uses what it has read for this long, and a change is answered this late. So no later request misses it. */
const LEASE_MS = 250;

const StoredSecret = SecretView.omit({ placeholder: true }).extend({ sealedValue: z.string(), valueBytes: z.int() });
type StoredSecret = z.infer<typeof StoredSecret>;

/** One record for a team, so that one conditional write keeps its names unique and its limits. Only current versions. */
const SecretsRecord = z.object({ format: Format, secrets: z.array(StoredSecret) });

export class SecretLimitError extends AenvError {
  constructor(limit: string) {
    super('conflict', `A team may have at most ${limit}; delete a secret first.`);
  }
}

/** Gives the value of the secret with that reference, if there is one. */
export type SecretValues = (reference: string) => string | undefined;

export interface SecretContent {
  value: string;
  metadata?: Record<string, string>;
}

export interface NewSecret extends SecretContent {
  randomizedPlaceholder?: boolean;
  /** A repeat with it returns the secret that the first call made, whatever else it asks for. */
  idempotencyKey?: string;
}

/** The message does not quote `idOrName`, which may be a value that was passed by mistake. */
function find(secrets: StoredSecret[], idOrName: string): StoredSecret {
  const found = secrets.find(({ secretID, name }) => secretID === idOrName || name === idOrName.toLowerCase());
  if (!found) throw new AenvError('not-found', 'There is no secret with that id or name.');
  return found;
}

function withinLimits(secrets: StoredSecret[]): StoredSecret[] {
  if (secrets.length > MAX_SECRETS) throw new SecretLimitError(`${MAX_SECRETS} secrets`);
  const bytes = secrets.reduce((sum, { valueBytes, metadata }) => sum + valueBytes + metadataBytes(metadata), 0);
  if (bytes > MAX_TEAM_BYTES) throw new SecretLimitError(`${MAX_TEAM_BYTES} bytes of secrets and their metadata`);
  return secrets;
}

/** The teams' secrets. API servers change them, and hosts read their values. */
export class TeamSecrets {
  readonly #store: ObjectStore;
  readonly #secret: ClusterSecret;
  readonly #mutex = new KeyedMutex();
  /** An entry's age counts from the start of its read. */
  readonly #leases = new LRUCache<string, Promise<StoredSecret[]>>({
    ttl: LEASE_MS,
    ttlResolution: 0,
    ttlAutopurge: true,
  });

  constructor(store: ObjectStore, secret: ClusterSecret) {
    this.#store = store;
    this.#secret = secret;
  }

  /** By name. */
  async list(teamId: string): Promise<SecretView[]> {
    return (await this.#read(teamId)).map((secret) => this.#viewOf(secret)).sort((a, b) => (a.name < b.name ? -1 : 1));
  }

  async get(teamId: string, idOrName: string): Promise<SecretView> {
    return this.#viewOf(find(await this.#read(teamId), idOrName));
  }

  async create(teamId: string, name: string, wanted: NewSecret): Promise<SecretView> {
    const { value, metadata = {}, randomizedPlaceholder = false, idempotencyKey } = wanted;
    const secretID = SECRET_ID_PREFIX + (idempotencyKey ? derivedId(teamId, idempotencyKey) : randomId());
    const now = new Date().toISOString();
    const facts = { secretID, name, randomizedPlaceholder, createdAt: now };
    const made = { ...facts, currentVersion: 1, metadata, updatedAt: now, ...this.#seal(value) };
    const changed = await this.#change(teamId, (secrets) => {
      if (secrets.some((other) => other.secretID === secretID)) return secrets;
      if (secrets.some((other) => other.name === name)) {
        throw new AenvError('conflict', `There is a secret named ${name} already; update it, or choose another name.`);
      }
      return withinLimits([...secrets, made]);
    });
    return this.#viewOf(find(changed, secretID));
  }

  /** Without `metadata` it keeps what it has. */
  async update(teamId: string, idOrName: string, { value, metadata }: SecretContent): Promise<SecretView> {
    const changed = await this.#change(teamId, (secrets) => {
      const old = find(secrets, idOrName);
      const updated = {
        ...old,
        ...this.#seal(value),
        currentVersion: old.currentVersion + 1,
        metadata: metadata ?? old.metadata,
        updatedAt: new Date().toISOString(),
      };
      return withinLimits(secrets.with(secrets.indexOf(old), updated));
    });
    return this.#viewOf(find(changed, idOrName));
  }

  async delete(teamId: string, idOrName: string): Promise<void> {
    await this.#change(teamId, (secrets) => secrets.toSpliced(secrets.indexOf(find(secrets, idOrName)), 1));
  }

  /** For a team that is removed. */
  deleteAll(teamId: string): Promise<void> {
    return this.#store.delete(keys.secrets(teamId));
  }

  /** The team's values, with every change that has been answered. It fails while the store does. */
  async values(teamId: string): Promise<SecretValues> {
    let read = this.#leases.get(teamId);
    if (!read) this.#leases.set(teamId, (read = this.#read(teamId)));
    const secrets = await read;
    return (reference) => {
      const isRandom = reference.startsWith(RANDOMIZED_PREFIX);
      const sealed = secrets.find(
        (secret) => secret.randomizedPlaceholder === isRandom && this.#referenceOf(secret) === reference,
      )?.sealedValue;
      return sealed && this.#secret.decrypt(sealed, z.string());
    };
  }

  /** A randomized one is a credential, so it is derived and never stored. */
  #referenceOf({ name, randomizedPlaceholder, secretID, createdAt }: StoredSecret): string {
    if (!randomizedPlaceholder) return name;
    return RANDOMIZED_PREFIX + this.#secret.token('placeholder', `${secretID} ${createdAt}`).slice(0, 32);
  }

  #viewOf(secret: StoredSecret): SecretView {
    return { ...SecretView.parse(secret), placeholder: placeholderOf(this.#referenceOf(secret)) };
  }

  #seal(value: string): Pick<StoredSecret, 'sealedValue' | 'valueBytes'> {
    return { sealedValue: this.#secret.encrypt(value), valueBytes: Buffer.byteLength(value) };
  }

  async #read(teamId: string): Promise<StoredSecret[]> {
    return (await getRecord(this.#store, keys.secrets(teamId), SecretsRecord))?.secrets ?? [];
  }

  async #change(teamId: string, change: (secrets: StoredSecret[]) => StoredSecret[]): Promise<StoredSecret[]> {
    // Writers take turns, since all but one of those that race would have to begin again.
    const record = await this.#mutex.run(teamId, () =>
      updateRecord(this.#store, keys.secrets(teamId), SecretsRecord, (current) => ({
        format: FORMAT,
        secrets: change(current?.secrets ?? []),
      })),
    );
    await sleep(LEASE_MS);
    return record?.secrets ?? [];
  }
}
