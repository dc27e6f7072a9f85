import type { AwaitedCall, CaptureRequest } from '../../domain/hosts/requests.ts';
import { rest } from '../../util/timers.ts';
import { capture, type CaptureTools } from './capture.ts';
import type { Ledger, MachineRecord } from './ledger.ts';
import type { RunningMachine } from './running-machines.ts';

/** How long a saved guest stands still for a decision that may never come, as when Temporal is down. */
const HOLD_MS = 250;

/**
 * The head start of a pause: the machine is stopped and saved while Temporal records the request. That becomes a
 * snapshot only if the workflow asks for it. Otherwise the machine goes on, and its next snapshot has those layers.
 */
export class EarlyPause {
  readonly #tools: CaptureTools & { ledger: Ledger };
  readonly #call: AwaitedCall;
  readonly #machine: RunningMachine;
  readonly #asked = Promise.withResolvers<CaptureRequest>();
  #failure: { error: unknown } | undefined;

  constructor(tools: CaptureTools & { ledger: Ledger }, call: AwaitedCall, machine: RunningMachine) {
    this.#tools = tools;
    this.#call = call;
    this.#machine = machine;
  }

  /** Call it in the sandbox's turn. It keeps its failure for `rethrow`. */
  async run(signal: AbortSignal): Promise<void> {
    const { ledger, snapshots } = this.#tools;
    const { id } = this.#call;
    const { guest, gone } = this.#machine;
    const entry = ledger.get(id);
    const record = entry?.machine;
    if (!record || gone.signal.aborted || signal.aborted) return;

    const confirm = async (): Promise<string | undefined> => {
      const request = await Promise.race([this.#asked.promise, rest(HOLD_MS, gone.signal)]);
      return request && this.#isFor(request) ? request.snapshotId : undefined;
    };
    const saveRecord = (machine: MachineRecord): Promise<void> => ledger.put({ ...entry, machine });
    // A workflow numbers its operations from 1.
    const draft = { id, snapshotId: `${id}-0`, memory: true, stop: true };
    try {
      await snapshots.usage.during((use) => {
        use([draft.snapshotId]);
        return capture(this.#tools, { guest, record, saveRecord, confirm }, { ...draft, purpose: 'pause' });
      });
    } catch (error) {
      this.#failure = { error };
    }
    // What is left of it, the collector finds too.
    snapshots.remove(draft.snapshotId).catch(() => undefined);
  }

  /** Call it with each capture that the workflow asks for, before that has its turn. Any but this pause calls it off. */
  hear(request: CaptureRequest): void {
    if (this.#isFor(request)) this.#machine.isClosed = true;
    this.#asked.resolve(request);
  }

  /** A pause whose head start has failed does not stop the guest a second time. */
  rethrow(request: CaptureRequest): void {
    if (this.#failure && this.#isFor(request)) throw this.#failure.error;
  }

  #isFor({ id, epoch, operation, requestId, purpose, memory }: CaptureRequest): boolean {
    const entry = this.#tools.ledger.get(id);
    const isCurrent = entry?.machine?.epoch === epoch && operation > entry.failedOperation;
    return isCurrent && requestId === this.#call.requestId && purpose === 'pause' && memory;
  }
}
