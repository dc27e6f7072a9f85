import { randomUUID } from 'node:crypto';
import { LRUCache } from 'lru-cache';
import { AenvError } from '../domain/errors.ts';
import { FORMAT } from '../domain/record.ts';
import type { ClusterSecret } from '../domain/secrets.ts';
import { type Delivery, MAX_WEBHOOKS, type Webhook, type WebhookFields, WebhooksRecord } from '../domain/webhooks.ts';
import { keys } from './keys.ts';
import type { ObjectStore } from './object-store.ts';
import { withStoreTimeout } from './outage.ts';
import { getRecord, updateRecord } from './records.ts';

/** For so long after a change, a retry on another API server may still go by the old registration. */
const CACHED_MS = 2_000;
const LOOK_INTERVAL_MS = 30_000;

function named(webhooks: Webhook[], id: string): Webhook {
  const webhook = webhooks.find((each) => each.id === id);
  if (!webhook) throw new AenvError('not-found', `Webhook ${id.slice(0, 64)} was not found.`);
  return webhook;
}

/** The webhooks that teams have registered, in one record a team. */
export class Webhooks {
  readonly #store: ObjectStore;
  readonly #secret: ClusterSecret;
  readonly #recent = new LRUCache<string, Webhook[]>({
    max: 1_000,
    ttl: CACHED_MS,
    fetchMethod: (teamId) => this.list(teamId),
    ignoreFetchAbort: true,
  });
  #inUse = false;
  #lookedAt = -Infinity;

  constructor(store: ObjectStore, secret: ClusterSecret) {
    this.#store = store;
    this.#secret = secret;
  }

  async list(teamId: string): Promise<Webhook[]> {
    const record = await getRecord(this.#store, keys.webhooks(teamId), WebhooksRecord);
    this.#inUse ||= record !== undefined;
    return record?.webhooks ?? [];
  }

  /** Whether any team has had a webhook. One that this process has not met may go unnoticed for half a minute. */
  async inUse(): Promise<boolean> {
    if (this.#inUse || performance.now() < this.#lookedAt + LOOK_INTERVAL_MS) return this.#inUse;
    const records = this.#store.list(keys.allWebhooks)[Symbol.asyncIterator]();
    if (!(await withStoreTimeout(records.next())).done) this.#inUse = true;
    await records.return?.();
    this.#lookedAt = performance.now();
    return this.#inUse;
  }

  async get(teamId: string, id: string): Promise<Webhook> {
    return named(await this.list(teamId), id);
  }

  /** Undefined if it has been deleted. It seldom costs a read. */
  async of({ webhookId, revision, event }: Delivery): Promise<Webhook | undefined> {
    const teamId = event.sandbox_team_id;
    const find = (webhooks: Webhook[] = []): Webhook | undefined => webhooks.find(({ id }) => id === webhookId);
    const recent = find(await this.#recent.fetch(teamId));
    return recent && recent.revision >= revision ? recent : find(await this.list(teamId));
  }

  async add(teamId: string, { signatureSecret, ...fields }: WebhookFields): Promise<Webhook> {
    const sealedSecret = this.#secret.encrypt(signatureSecret);
    const createdAt = new Date().toISOString();
    const webhook = { ...fields, id: randomUUID(), teamId, createdAt, sealedSecret, revision: 0 };
    await this.#change(teamId, (webhooks) => {
      // A write whose answer was lost is tried again.
      const others = webhooks.filter(({ id }) => id !== webhook.id);
      if (others.length < MAX_WEBHOOKS) return [...others, webhook];
      throw new AenvError('exhausted', `A team may have ${MAX_WEBHOOKS} webhooks; delete one first.`);
    });
    return webhook;
  }

  async update(teamId: string, id: string, { signatureSecret, ...fields }: Partial<WebhookFields>): Promise<Webhook> {
    const sealed = signatureSecret !== undefined && { sealedSecret: this.#secret.encrypt(signatureSecret) };
    const after = await this.#change(teamId, (webhooks) => {
      const old = named(webhooks, id);
      return webhooks.with(webhooks.indexOf(old), { ...old, ...fields, ...sealed, revision: old.revision + 1 });
    });
    return named(after, id);
  }

  async delete(teamId: string, id: string): Promise<void> {
    await this.#change(teamId, (webhooks) => webhooks.toSpliced(webhooks.indexOf(named(webhooks, id)), 1));
  }

  /** Their deliveries end at their next attempts. */
  async removeTeam(teamId: string): Promise<void> {
    await this.#store.delete(keys.webhooks(teamId));
    this.#recent.delete(teamId);
  }

  async #change(teamId: string, change: (webhooks: Webhook[]) => Webhook[]): Promise<Webhook[]> {
    const written = await updateRecord(this.#store, keys.webhooks(teamId), WebhooksRecord, (record) => ({
      format: FORMAT,
      webhooks: change(record?.webhooks ?? []),
    }));
    this.#recent.delete(teamId);
    this.#inUse = true;
    return written?.webhooks ?? [];
  }
}
