import type { Logger } from 'pino';
import { z } from 'zod';
import { ExtensionParams, type PatchRequest, type StartHook } from '../../domain/extension.ts';
import type { MachineRef, StartRequest } from '../../domain/hosts/requests.ts';
import { derivedUuid } from '../../domain/ids.ts';
import { KernelArguments } from '../../domain/machine.ts';
import type { ClusterSecret } from '../../domain/secrets.ts';
import { teamIdOf } from '../../domain/teams.ts';
import { KeyedMutex } from '../../util/keyed-mutex.ts';
import type { HostNetwork, Slot } from '../network/index.ts';
import type { LaunchOptions } from '../sandboxes/launcher.ts';
import type { LocalSnapshots } from '../snapshots/local.ts';
import type { ExtensionClient } from './client.ts';

/** How long a network without a machine waits for its workflow, which may have been terminated. */
const IDLE_MS = 30_000;

const BootAnswer = z.object({ extraBootArgs: KernelArguments.nullish() });
const PatchAnswer = z.object({ customExtensionParams: ExtensionParams });

export interface LifecycleHooksOptions {
  client: ExtensionClient;
  network: HostNetwork;
  snapshots: LocalSnapshots;
  secret: ClusterSecret;
  logger: Logger;
}

/** One machine as the extension knows it, from its start hook to its stop hook. */
interface Instance {
  machine: MachineRef;
  slot: Slot;
  /** What the start hook answered. A failure stays, for whoever asks again. */
  started: Promise<{ hook: StartHook; kernelArguments: string[] }>;
  /** Present while a machine has the slot. */
  givenBack?: Promise<void>;
  timer?: NodeJS.Timeout;
}

const identityOf = ({ id, epoch }: MachineRef): { sandboxId: string; sandboxInstanceId: string } => ({
  sandboxId: id,
  sandboxInstanceId: derivedUuid('instance', id, String(epoch)),
});

const keyOf = ({ id, epoch }: MachineRef): string => `${id}-${epoch}`;

/**
 * Calls the extension's hooks, and keeps each machine's network from before the first until after the last. Workflows
 * ask for each call. One that they do not ask for, as for a sandbox that is older than the extension, is made anyway.
 */
export class LifecycleHooks {
  readonly #options: LifecycleHooksOptions;
  readonly #instances = new Map<string, Instance>();
  readonly #kept = new Set<string>();
  readonly #mutex = new KeyedMutex();

  constructor(options: LifecycleHooksOptions) {
    this.#options = options;
  }

  /** Makes the network of a machine that is about to be started. Returns the hook that it called. */
  start(request: StartRequest): Promise<StartHook> {
    return this.#mutex.run(keyOf(request), async () => (await (await this.#open(request)).started).hook);
  }

  /** For a start that may wait long for its turn: until the result is called, its network does not expire. */
  keep(machine: MachineRef): () => void {
    const key = keyOf(machine);
    this.#kept.add(key);
    return () => this.#kept.delete(key);
  }

  /** As `start`, and hands the network to that machine. */
  lend(request: StartRequest): Promise<LaunchOptions> {
    return this.#mutex.run(keyOf(request), async () => {
      const instance = await this.#open(request);
      const { kernelArguments } = await instance.started;
      return { kernelArguments, lent: { slot: instance.slot, giveBack: this.#lendOut(instance) } };
    });
  }

  /** For a machine that an earlier process started. The result gives its network back. */
  adopt(machine: MachineRef, slot: Slot): () => void {
    const instance = {
      machine,
      slot,
      started: Promise.resolve({ hook: 'start-resume' as const, kernelArguments: [] }),
    };
    this.#instances.set(keyOf(machine), instance);
    return this.#lendOut(instance);
  }

  /** Waits until the machine has ended. The hook is called even if this process never had its network. */
  stop(machine: MachineRef): Promise<void> {
    const { client, network } = this.#options;
    const key = keyOf(machine);
    return this.#mutex.run(key, async () => {
      const instance = this.#instances.get(key);
      await instance?.givenBack;
      clearTimeout(instance?.timer);
      this.#instances.delete(key);
      await client.post('stop', identityOf(machine)).finally(() => instance && network.release(instance.slot));
    });
  }

  /** Returns the sandbox's new parameters, encrypted, unless they are empty. */
  async patch({ id, teamId, sealedPatch }: PatchRequest): Promise<string | undefined> {
    const { client, secret } = this.#options;
    const body = { sandboxId: id, teamId: teamIdOf({ teamId }), patch: secret.decrypt(sealedPatch, z.unknown()) };
    const { customExtensionParams: params } = await client.ask('patch-params', body, PatchAnswer);
    return Object.keys(params).length > 0 ? secret.encrypt(params) : undefined;
  }

  /** Calls the stop hooks that are due. Machines that run are left to the next process. */
  async close(): Promise<void> {
    const idle = [...this.#instances.values()].filter(({ givenBack }) => !givenBack);
    await Promise.all(idle.map(({ machine }) => this.#stopUnasked(machine)));
  }

  async #open(request: StartRequest): Promise<Instance> {
    const { network, snapshots } = this.#options;
    const known = this.#instances.get(keyOf(request));
    if (known) return known;
    const boots = request.boot === true || !(await snapshots.load(request.snapshotId)).memory;
    const slot = await network.acquire();
    const { id, epoch } = request;
    const instance = { machine: { id, epoch }, slot, started: this.#callStart(request, slot, boots) };
    this.#instances.set(keyOf(request), instance);
    this.#expire(instance);
    return instance;
  }

  async #callStart(request: StartRequest, slot: Slot, boots: boolean): Instance['started'] {
    const { client, secret } = this.#options;
    const { sealedParams } = request;
    const body = {
      ...identityOf(request),
      teamId: teamIdOf(request),
      networkNamespacePath: slot.namespacePath,
      hostInteractionIp: slot.address,
      customExtensionParams: sealedParams === undefined ? undefined : secret.decrypt(sealedParams, ExtensionParams),
    };
    if (!boots) return client.post('start-resume', body).then(() => ({ hook: 'start-resume', kernelArguments: [] }));
    const { extraBootArgs } = await client.ask('start-fresh', body, BootAnswer);
    return { hook: 'start-fresh', kernelArguments: extraBootArgs ?? [] };
  }

  #lendOut(instance: Instance): () => void {
    const { promise, resolve } = Promise.withResolvers<void>();
    clearTimeout(instance.timer);
    instance.givenBack = promise;
    return () => {
      instance.givenBack = undefined;
      this.#expire(instance);
      resolve();
    };
  }

  #expire(instance: Instance): void {
    clearTimeout(instance.timer);
    instance.timer = setTimeout(() => {
      if (this.#kept.has(keyOf(instance.machine))) this.#expire(instance);
      else void this.#stopUnasked(instance.machine);
    }, IDLE_MS).unref();
  }

  #stopUnasked(machine: MachineRef): Promise<void> {
    const { logger } = this.#options;
    return this.stop(machine).catch((err: unknown) => logger.warn({ err, sandbox: machine.id }, 'a stop hook failed'));
  }
}
