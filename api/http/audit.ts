import type { Logger } from 'pino';
import { putAuditEntry } from '../../db/audit.ts';
import type { Database } from '../../db/database.ts';
import type { AuditEntry } from '../../domain/audit.ts';
import { randomId } from '../../domain/ids.ts';
import { isRefusal } from './errors.ts';
import type { Call, Route } from './route.ts';

const MAX_WAITING = 10_000;
const MAX_TEXT = 256;
const HIDDEN = '[hidden]';
/** Any other text may be a secret, as a value or in a URL, so a new route's fields are hidden until they are named here. */
const SHOWN_TEXT = ['name', 'team', 'image'];
const ID_FIELD = /^id$|ID$/;

type Action = Pick<Route, 'method' | 'path'>;

const fieldsOf = (value: unknown): [string, unknown][] =>
  typeof value === 'object' && value !== null ? Object.entries(value) : [];

const isText = (value: unknown): value is string => typeof value === 'string';
const isPlain = (value: unknown): boolean => value === null || ['number', 'boolean'].includes(typeof value);

function shown([name, value]: [string, unknown]): [string, unknown] {
  if (isText(value)) return [name, SHOWN_TEXT.includes(name) ? value.slice(0, MAX_TEXT) : HIDDEN];
  return [name, value === undefined || fieldsOf(value).every(([, inner]) => isPlain(inner)) ? value : HIDDEN];
}

function entryOf({ method, path }: Action, { params, query, body, caller }: Call, answer: unknown): AuditEntry {
  const ids = fieldsOf(answer).filter(([name, value]) => ID_FIELD.test(name) && isText(value));
  const details = Object.fromEntries([...[query, body].flatMap(fieldsOf).map(shown), ...ids]);
  const subject = Object.values(params).join(' ') || (isText(details.name) ? details.name : '');
  return {
    timestamp: new Date().toISOString(),
    key: caller.key,
    team: caller.team.name,
    teamID: caller.team.id,
    action: `${method.toUpperCase()} ${path}`,
    subject: subject.slice(0, MAX_TEXT),
    details,
    failed: false,
  };
}

/** Writes administrative changes to the server's log and to the database. No change waits for a database that is down. */
export class AuditLog {
  readonly #database: Database;
  readonly #logger: Logger;
  /** By id, those that the database has yet to take. */
  readonly #waiting = new Map<string, AuditEntry>();

  constructor({ database, logger }: { database: Database; logger: Logger }) {
    this.#database = database;
    this.#logger = logger;
  }

  /** Records a call once `handle` is over, unless it was refused, and so changed nothing. */
  async around<Answer>(declared: Action, call: Call, handle: () => Promise<Answer>): Promise<Answer> {
    const answer = await handle().catch(async (error: unknown) => {
      if (!isRefusal(error)) await this.#record({ ...entryOf(declared, call, undefined), failed: true });
      throw error;
    });
    await this.#record(entryOf(declared, call, answer));
    return answer;
  }

  /** Writes what an outage of the database has held back. */
  async flush(): Promise<void> {
    for (const [id, entry] of this.#waiting) {
      await putAuditEntry(this.#database, id, entry);
      this.#waiting.delete(id);
    }
  }

  async #record(entry: AuditEntry): Promise<void> {
    this.#logger.info({ audit: entry }, 'an administrative change');
    const id = randomId();
    await putAuditEntry(this.#database, id, entry).catch(() => {
      if (this.#waiting.size < MAX_WAITING) this.#waiting.set(id, entry);
    });
  }
}
