import { DEFAULT_TEAM_ID } from '../domain/teams.ts';
import { SAMPLE_SECONDS, type TimeWindow } from '../domain/telemetry.ts';
import type { Database } from './database.ts';
import type { SandboxIndex } from './sandboxes.ts';
import type { LoadStep, Tables } from './tables.ts';

const KEPT_SECONDS = 24 * 3600;

/** Each team's load over the last day. Each API server adds the starts that it has answered. */
export class LoadHistory {
  readonly #database: Database;
  readonly #index: SandboxIndex;
  #started = new Map<string, number>();

  constructor(database: Database, index: SandboxIndex) {
    this.#database = database;
    this.#index = index;
  }

  noteStart(teamId: string, count = 1): void {
    this.#started.set(teamId, (this.#started.get(teamId) ?? 0) + count);
  }

  /** Call it once in each step. */
  async sample(now = Date.now()): Promise<void> {
    const time = Math.floor(now / 1000 / SAMPLE_SECONDS) * SAMPLE_SECONDS;
    const [running, started] = [await this.#index.countRunning(), this.#started];
    this.#started = new Map();
    // In one order, so that two API servers cannot deadlock. Only `default` has steps in which it is idle.
    const teamIds = [...new Set([DEFAULT_TEAM_ID, ...running.keys(), ...started.keys()])].sort();
    const steps = teamIds.map((id) => ({
      team_id: id,
      time,
      running: running.get(id) ?? 0,
      started: started.get(id) ?? 0,
    }));
    await this.#add(steps).catch((error: unknown) => {
      for (const [teamId, count] of started) this.noteStart(teamId, count);
      throw error;
    });
    await this.#database.run((db) =>
      db
        .deleteFrom('team_load')
        .where('time', '<', time - KEPT_SECONDS)
        .execute(),
    );
  }

  /** The oldest first. It has every start that this API server has answered. */
  async read(teamId: string, { start = 0, end = Number.MAX_SAFE_INTEGER }: TimeWindow): Promise<LoadStep[]> {
    if (this.#started.has(teamId)) await this.sample();
    return this.#database.run((db) =>
      db
        .selectFrom('team_load')
        .select(['time', 'running', 'started'])
        .where('team_id', '=', teamId)
        .where('time', '>=', start)
        .where('time', '<=', end)
        .orderBy('time')
        .execute(),
    );
  }

  async #add(steps: Tables['team_load'][]): Promise<void> {
    await this.#database.run((db) =>
      db
        .insertInto('team_load')
        .values(steps)
        .onConflict((conflict) =>
          conflict.columns(['team_id', 'time']).doUpdateSet((eb) => ({
            running: eb
              .case()
              .when('team_load.running', '>', eb.ref('excluded.running'))
              .thenRef('team_load.running')
              .elseRef('excluded.running')
              .end(),
            started: eb('team_load.started', '+', eb.ref('excluded.started')),
          })),
        )
        .execute(),
    );
  }
}
