import { type Kysely, type RawBuilder, sql } from 'kysely';
import { CLIENT_STATE, SandboxState } from '../domain/sandbox.ts';
import type { Database } from './database.ts';
import { setMeta } from './meta.ts';
import type { Tables } from './tables.ts';

const COUNTED_STATES = SandboxState.options.filter((state) => state !== 'ended' && CLIENT_STATE[state] !== 'paused');

/** A sandbox that is about to run, at that size. */
export interface Claim {
  id: string;
  cpuCount: number;
  memoryMiB: number;
}

export interface TeamLoad {
  sandboxes: number;
  cpus: number;
  memoryMiB: number;
}

export interface Reservation {
  id: string;
  teamId: string;
  claims: Claim[];
  /** In milliseconds. After it, its holder is taken to have died. */
  expiresAt: number;
}

interface Counted {
  reservation: string | null;
  sandbox_id: string | null;
  sandboxes: number;
  cpus: number;
  memory_mib: number;
}

/**
 * What the index has running, as one row, and then what each claim adds to that. One statement sees one
 * moment, so a sandbox that passes from its reservation to the index is neither missed nor counted twice.
 */
async function countedOf(db: Kysely<Tables>, teamId: string): Promise<Counted[]> {
  const runs = sql`s.ended_at is null and s.state in (${sql.join(COUNTED_STATES)})`;
  const excess = (column: string): RawBuilder<number> => {
    const more = sql`${sql.ref(`r.${column}`)} - coalesce(${sql.ref(`s.${column}`)}, 0)`;
    return sql`case when ${more} > 0 then ${more} else 0 end`;
  };
  const { rows } = await sql<Counted>`
    select null as reservation, null as sandbox_id, count(*) as sandboxes,
      cast(coalesce(sum(s.cpus), 0) as bigint) as cpus, cast(coalesce(sum(s.memory_mib), 0) as bigint) as memory_mib
    from sandboxes s where s.team_id = ${teamId} and ${runs}
    union all
    select r.id, r.sandbox_id, case when s.id is null then 1 else 0 end, ${excess('cpus')}, ${excess('memory_mib')}
    from reservations r left join sandboxes s on s.id = r.sandbox_id and ${runs} where r.team_id = ${teamId}
  `.execute(db);
  return rows;
}

/** Several calls may each reserve one sandbox, as when they race to resume it. */
function totalOf(rows: Counted[]): TeamLoad {
  const total = { sandboxes: 0, cpus: 0, memoryMiB: 0 };
  for (const same of Map.groupBy(rows, ({ sandbox_id }) => sandbox_id).values()) {
    total.sandboxes += Math.max(...same.map(({ sandboxes }) => sandboxes));
    total.cpus += Math.max(...same.map(({ cpus }) => cpus));
    total.memoryMiB += Math.max(...same.map(({ memory_mib }) => memory_mib));
  }
  return total;
}

/** Room in a team's quotas, for sandboxes that the index does not have as running yet. No counter can drift from it. */
export class Reservations {
  readonly #database: Database;

  constructor(database: Database) {
    this.#database = database;
  }

  async loadOf(teamId: string): Promise<TeamLoad> {
    return totalOf(await this.#database.run((db) => countedOf(db, teamId)));
  }

  /** Makes the reservation unless `check` throws. A team's reservations take turns, among all API servers. */
  add(
    { id, teamId, claims, expiresAt }: Reservation,
    check: (before: TeamLoad, after: TeamLoad) => void,
  ): Promise<void> {
    const rows = claims.map((claim) => ({
      id,
      sandbox_id: claim.id,
      team_id: teamId,
      cpus: claim.cpuCount,
      memory_mib: claim.memoryMiB,
      expires_at: expiresAt,
    }));
    return this.#database.transaction(async (db) => {
      await setMeta(db, `quota/${teamId}`, id);
      await db.insertInto('reservations').values(rows).execute();
      const counted = await countedOf(db, teamId);
      check(totalOf(counted.filter(({ reservation }) => reservation !== id)), totalOf(counted));
    });
  }

  async renew(ids: string[], expires_at: number): Promise<void> {
    if (ids.length === 0) return;
    await this.#database.run((db) =>
      db.updateTable('reservations').set({ expires_at }).where('id', 'in', ids).execute(),
    );
  }

  /** The whole reservation, or its claim on one sandbox. */
  async remove(id: string, sandboxId?: string): Promise<void> {
    await this.#database.run((db) => {
      const whole = db.deleteFrom('reservations').where('id', '=', id);
      return (sandboxId === undefined ? whole : whole.where('sandbox_id', '=', sandboxId)).execute();
    });
  }

  expired(now: number): Promise<{ id: string; sandbox_id: string }[]> {
    return this.#database.run((db) =>
      db.selectFrom('reservations').select(['id', 'sandbox_id']).where('expires_at', '<', now).execute(),
    );
  }
}
