import { CancellationScope } from '@temporalio/workflow';
import type { SandboxEnd } from '../../domain/sandbox.ts';
import { reasonFor, refusal } from '../calls.ts';

type Around = <T>(work: () => Promise<T> | T) => Promise<T>;

/** Runs a sandbox's operations one at a time, until it ends. */
export class OperationQueue {
  /** Set once, by the first reason to end. */
  end: SandboxEnd | undefined;
  readonly #sandboxId: string;
  readonly #beforeEach: () => void;
  readonly #around: Around | undefined;
  #tail: Promise<unknown> = Promise.resolve();
  #current: CancellationScope | undefined;
  #pending = 0;

  constructor(sandboxId: string, beforeEach: () => void, around?: Around) {
    this.#around = around;
    this.#sandboxId = sandboxId;
    this.#beforeEach = beforeEach;
  }

  get idle(): boolean {
    return this.#pending === 0;
  }

  /** Rejects only with failures that an update may throw. */
  take<T>(work: () => Promise<T> | T): Promise<T> {
    this.#pending++;
    const result = this.#tail.then(async () => {
      try {
        this.#beforeEach();
        if (this.end) throw this.gone();
        this.#current = new CancellationScope();
        return await this.#current.run(async () => (this.#around ? this.#around(work) : work()));
      } catch (error) {
        const reason = reasonFor(error);
        if (reason.type === 'host-lost') this.end ??= { reason: 'host-lost', detail: reason.message };
        throw this.end ? this.gone() : reason;
      } finally {
        this.#current = undefined;
        this.#pending--;
      }
    });
    this.#tail = result.catch(() => undefined);
    return result;
  }

  /** Needs no turn: it cancels the operation in progress, and those that wait are refused. */
  finish(end: SandboxEnd): void {
    this.end ??= end;
    this.#current?.cancel();
  }

  gone(): Error {
    const { reason, detail, kind = 'failed' } = this.end ?? {};
    if (reason === 'start-failed') return refusal(kind, `Sandbox ${this.#sandboxId} did not start: ${detail}`);
    return refusal('not-found', `Sandbox ${this.#sandboxId} was not found: it has ended (${reason}).`);
  }
}
