import type { CaptureRequest, EgressRequest, MachineRef, StartRequest } from '../domain/hosts/requests.ts';
import type { Supervisor } from '../host/sandboxes/supervisor.ts';
import { activity, workflowIdOf } from './define.ts';

export interface MachineActivities {
  /** Returns when the machine began to run, by the host's clock, unless it has ended since. */
  startMachine(request: StartRequest): Promise<number | undefined>;
  /** Returns true if it has saved the memory of a guest that did not answer. */
  captureMachine(request: CaptureRequest): Promise<boolean | undefined>;
  setEgress(request: EgressRequest): Promise<void>;
  endSandbox(request: { id: string }): Promise<void>;
  knowsMachine(machine: MachineRef): Promise<boolean>;
  runsMachine(machine: MachineRef): Promise<boolean>;
}

/** None of these stops when its activity is cancelled: only `endSandbox` interrupts the others. */
export const createMachineActivities = (supervisor: Supervisor): MachineActivities => ({
  startMachine: activity((request, context) =>
    supervisor.start(workflowIdOf(context), { ...request, repeated: request.repeated ?? context.info.attempt > 1 }),
  ),
  captureMachine: activity((request) => supervisor.capture(request)),
  setEgress: activity((request) => supervisor.setEgress(request)),
  knowsMachine: (machine) => Promise.resolve(supervisor.knows(machine)),
  runsMachine: (machine) => Promise.resolve(supervisor.runs(machine)),
  endSandbox: activity(({ id }) => supervisor.end(id)),
});
