import { sandboxOfUnnumbered } from '../../domain/timeline/checkpoints.ts';
import type { AgentClient } from '../agent/client.ts';
import type { MachineRecord } from '../sandboxes/ledger.ts';
import { Checkpointer, type CheckpointSubject, type CheckpointTools } from './checkpointer.ts';
import { StepLog } from './steps.ts';

export interface TimelinesOptions extends CheckpointTools {
  /** A sandbox with checkpoints has its steps recorded in any case. */
  recordSteps: boolean;
}

export interface TimelineSubject extends Omit<CheckpointSubject, 'epoch'> {
  agent: AgentClient;
  record: MachineRecord;
}

/** Gives each sandbox's machine on this host its step log, and its checkpoints. */
export class Timelines {
  readonly #options: TimelinesOptions;

  constructor(options: TimelinesOptions) {
    this.#options = options;
  }

  open({ record, ...machine }: TimelineSubject): StepLog | undefined {
    const { recorder, recordSteps, logger } = this.#options;
    const { epoch, checkpoints, recordOutput = false } = record;
    // The sandbox's next host, and whoever reads it after its end, must not wait for a batch to fill.
    machine.gone.addEventListener('abort', () => recorder.flushWithin(machine.id, 0));
    if (!recordSteps && !checkpoints) return undefined;
    const checkpointer = checkpoints ? new Checkpointer(this.#options, { ...machine, epoch }) : undefined;
    return new StepLog({ ...machine, epoch, recordOutput, recorder, checkpointer, logger });
  }

  /** No workflow would upload the checkpoints that an earlier process left unfinished, and nobody was told of them. */
  async removeUnfinished(): Promise<void> {
    const { snapshots } = this.#options;
    for (const id of await snapshots.notDurable()) if (sandboxOfUnnumbered(id)) await snapshots.remove(id);
  }
}
