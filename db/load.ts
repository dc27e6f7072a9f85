import { SAMPLE_SECONDS, type TimeWindow } from '../domain/telemetry.ts';
import type { Database } from './database.ts';
import type { SandboxIndex } from './sandboxes.ts';
import type { LoadStep } from './tables.ts';

const KEPT_SECONDS = 24 * 3600;

/** The fleet's load over the last day. Each API server adds the starts that it has answered. */
export class LoadHistory {
  readonly #database: Database;
  readonly #index: SandboxIndex;
  #started = 0;

  constructor(database: Database, index: SandboxIndex) {
    this.#database = database;
    this.#index = index;
  }

  noteStart(): void {
    this.#started++;
  }

  /** Call it once in each step. */
  async sample(now = Date.now()): Promise<void> {
    const time = Math.floor(now / 1000 / SAMPLE_SECONDS) * SAMPLE_SECONDS;
    const [running, started] = [await this.#index.countRunning(), this.#started];
    this.#started = 0;
    await this.#add({ time, running, started }).catch((error: unknown) => {
      this.#started += started;
      throw error;
    });
    await this.#database.run((db) =>
      db
        .deleteFrom('load_steps')
        .where('time', '<', time - KEPT_SECONDS)
        .execute(),
    );
  }

  /** The oldest first. It has every start that this API server has answered. */
  async read({ start = 0, end = Number.MAX_SAFE_INTEGER }: TimeWindow): Promise<LoadStep[]> {
    if (this.#started > 0) await this.sample();
    return this.#database.run((db) =>
      db
        .selectFrom('load_steps')
        .selectAll()
        .where('time', '>=', start)
        .where('time', '<=', end)
        .orderBy('time')
        .execute(),
    );
  }

  async #add(step: LoadStep): Promise<void> {
    await this.#database.run((db) =>
      db
        .insertInto('load_steps')
        .values(step)
        .onConflict((conflict) =>
          conflict.column('time').doUpdateSet((eb) => ({
            running: eb
              .case()
              .when('load_steps.running', '>', step.running)
              .thenRef('load_steps.running')
              .elseRef('excluded.running')
              .end(),
            started: eb('load_steps.started', '+', step.started),
          })),
        )
        .execute(),
    );
  }
}
