import { AenvError } from '../domain/errors.ts';
import type { Resources } from '../domain/machine.ts';
import type { Supervisor } from '../host/sandboxes/supervisor.ts';
import { type BaseDiskOptions, saveBaseDisk } from '../host/snapshots/base.ts';
import { activity } from './define.ts';

/** What most sandboxes run first. Once in the template's memory, its files are shared by all of them. */
const WARM_UP = 'sudo true && git --version && python3 -c "import http.server, json, subprocess"';

export interface BaseActivities {
  importBaseDisk(request: { snapshotId: string; size: Omit<Resources, 'diskMiB'> }): Promise<Resources>;
  warmUpBase(request: { id: string }): Promise<void>;
}

export const createBaseActivities = (options: BaseDiskOptions, supervisor: Supervisor): BaseActivities => ({
  importBaseDisk: activity(({ snapshotId, size }) => saveBaseDisk(options, snapshotId, size)),

  warmUpBase: activity(async ({ id }, { cancellationSignal: signal }) => {
    const sandbox = supervisor.find(id);
    if (!sandbox) throw new AenvError('failed', 'The machine ended before it was warmed up.');
    const { agent, user } = sandbox;
    const { exitCode } = await agent.run({ command: '/bin/bash', args: ['-l', '-c', WARM_UP], user, signal });
    if (exitCode !== 0) throw new AenvError('failed', `The base file system is broken: ${WARM_UP} failed in it.`);
    await agent.volumes.prepare(signal);
  }),
});
