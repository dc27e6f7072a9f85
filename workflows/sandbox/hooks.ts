import { isCancellation, log, proxyActivities } from '@temporalio/workflow';
import type { HookActivities } from '../../activities/hooks.ts';
import type { PatchRequest } from '../../domain/extension.ts';
import type { MachineRef, StartRequest } from '../../domain/hosts/requests.ts';
import { hostQueue } from '../../domain/names.ts';
import { askHost, reasonFor, refusal } from '../calls.ts';

/** A host that does not take such a call soon is not waited for, and none is made twice. */
const once = (host: string, summary: string): HookActivities =>
  proxyActivities<HookActivities>({
    taskQueue: hostQueue(host),
    summary,
    scheduleToStartTimeout: '5s',
    startToCloseTimeout: '15s',
    retry: { maximumAttempts: 1 },
    cancellationType: 'TRY_CANCEL',
  });

/** Returns the new parameters. Whatever goes wrong, the patch counts as refused. */
export async function callPatchHook(host: string, request: PatchRequest): Promise<string | undefined> {
  try {
    return await once(host, 'Hook: patch-params').callPatchHook(request);
  } catch (error) {
    throw isCancellation(error) ? error : refusal('invalid', reasonFor(error).message);
  }
}

/** The extension's hooks around each machine of one sandbox. */
export class MachineHooks {
  /** The machine whose start hook may have been called, and whose stop hook has not. */
  #open: { host: string; machine: MachineRef } | undefined;

  constructor(running: { host: string; machine: MachineRef } | undefined) {
    this.#open = running;
  }

  async start(host: string, request: StartRequest): Promise<void> {
    await this.stop();
    this.#open = { host, machine: { id: request.id, epoch: request.epoch } };
    await askHost(host, 'Hook: start', (h) => h.callStartHook(request), { mayGiveUp: true }).catch((error: unknown) => {
      // No machine was asked for, so another host may have it.
      throw reasonFor(error).type === 'host-lost' ? refusal('exhausted', reasonFor(error).message) : error;
    });
  }

  /** Call it once the machine has ended, or has failed to start. Only a cancellation fails it. */
  async stop(): Promise<void> {
    if (!this.#open) return;
    const { host, machine } = this.#open;
    try {
      await once(host, 'Hook: stop').callStopHook(machine);
    } catch (error) {
      if (isCancellation(error)) throw error;
      log.warn('the stop hook failed', { reason: reasonFor(error).message });
    }
    this.#open = undefined;
  }
}
