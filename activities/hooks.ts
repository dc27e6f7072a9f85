import { AenvError } from '../domain/errors.ts';
import type { PatchRequest, StartHook } from '../domain/extension.ts';
import type { MachineRef, StartRequest } from '../domain/hosts/requests.ts';
import type { LifecycleHooks } from '../host/extension/hooks.ts';
import { final } from '../host/sandboxes/failures.ts';
import { activity } from './define.ts';

export interface HookActivities {
  /** Returns the hook's name, unless this host has no extension. */
  callStartHook(request: StartRequest): Promise<StartHook | undefined>;
  callStopHook(machine: MachineRef): Promise<void>;
  /** Returns the new parameters, encrypted, unless they are empty. */
  callPatchHook(request: PatchRequest): Promise<string | undefined>;
}

export const createHookActivities = (hooks: LifecycleHooks | undefined): HookActivities => ({
  callStartHook: activity(async (request) =>
    hooks?.start(request).catch((error: unknown) => {
      throw final('start the machine', error);
    }),
  ),
  callStopHook: activity(async (machine) => hooks?.stop(machine)),
  callPatchHook: activity((request) => {
    if (!hooks) throw new AenvError('invalid', "The sandbox's host has no AENV_CUSTOM_EXTENSION_URL.");
    return hooks.patch(request);
  }),
});
