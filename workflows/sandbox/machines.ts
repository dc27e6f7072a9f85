import { isCancellation, workflowInfo } from '@temporalio/workflow';
import { type Features, featuresOf, type Need } from '../../domain/hosts/placement.ts';
import type { CaptureRequest } from '../../domain/hosts/requests.ts';
import type { Resources } from '../../domain/machine.ts';
import type { SnapshotRef } from '../../domain/manifest.ts';
import type { Egress } from '../../domain/network.ts';
import type { SandboxFacts } from '../../domain/sandbox.ts';
import type { Started } from '../../domain/transitions.ts';
import { askHost, reasonFor } from '../calls.ts';
import { startSomewhere } from '../placing.ts';
import { MachineHooks } from './hooks.ts';
import { type StartOptions, startRequestOf } from './starting.ts';

export interface Counters {
  epoch: number;
  operation: number;
}

export type MachineOptions = Omit<StartOptions, 'epoch' | 'snapshotId'>;
export type CaptureOptions = Pick<
  CaptureRequest,
  'purpose' | 'memory' | 'stop' | 'strict' | 'idleAt' | 'requestId' | 'intent'
>;

export interface Captured {
  snapshot: SnapshotRef;
  unresponsive?: boolean;
}

/** The machines that one sandbox has, one after another, and the numbers by which hosts tell a repeat from a new call. */
export class Machines implements Counters {
  epoch: number;
  operation: number;
  /** Where a machine runs, or may be starting. */
  host: string | undefined;
  /** A host was lost during a start. The machine may have run and taken writes, so no other may take its place. */
  lost = false;
  /** The network policy of the current machine, and of the next. */
  egress: Egress | undefined;
  sealedParams: string | undefined;
  /** Of the current machine, and of the next unless its start gives a size. */
  resources: Resources;
  readonly hooks: MachineHooks | undefined;
  readonly #facts: SandboxFacts;

  constructor(facts: SandboxFacts, counters: Counters | undefined, host: string | undefined) {
    this.#facts = facts;
    this.resources = facts.resources;
    this.epoch = counters?.epoch ?? 0;
    this.operation = counters?.operation ?? 0;
    this.host = host;
    const running =
      host !== undefined && counters ? { host, machine: { id: facts.id, epoch: counters.epoch } } : undefined;
    this.hooks = facts.hasHooks ? new MachineHooks(running) : undefined;
  }

  get features(): Features {
    return featuresOf({ volumeMounts: this.#facts.volumeMounts, sealedParams: this.sealedParams });
  }

  /** `firstChoice` is tried without asking for offers. */
  async start(
    summary: string,
    snapshot: SnapshotRef,
    options: MachineOptions,
    { firstChoice, ...where }: Pick<Need, 'prefer' | 'leaving'> & { firstChoice?: string },
  ): Promise<Started> {
    const { id } = this.#facts;
    const resources = { ...this.resources, ...options.size };
    const earliest = this.epoch === 0 ? workflowInfo().startTime.getTime() : Date.now();
    let startedAt: number | undefined;
    const startOn = async (host: string): Promise<void> => {
      const request = startRequestOf(this.#facts, this, {
        ...options,
        epoch: ++this.epoch,
        snapshotId: snapshot.id,
        askedAt: Date.now(),
      });
      let calls = 0;
      this.host = host;
      try {
        if (this.hooks) await this.hooks.start(host, request);
        // A create may have reached the host through the API server, whatever became of the activity.
        startedAt = await askHost(
          host,
          summary,
          (h) => h.startMachine({ ...request, repeated: calls++ > 0 || undefined }),
          {
            mayGiveUp: request.epoch > 1 || this.#facts.parent !== undefined,
          },
        );
      } catch (error) {
        this.lost = reasonFor(error).type === 'host-lost';
        if (isCancellation(error)) throw error;
        this.host = undefined;
        if (this.hooks) await this.hooks.stop();
        throw error;
      }
    };
    const sandbox = this.epoch > 0 ? { id, waking: options.purpose === 'wake' || undefined } : undefined;
    const need = { resources, snapshot, boot: options.boot, ...this.features, sandbox, ...where };
    const host = await startSomewhere(need, startOn, firstChoice);
    this.resources = resources;
    // An API server may have answered with the host's time, which counts unless that clock is clearly wrong.
    return { host, at: Math.min(Math.max(startedAt ?? Infinity, earliest), Date.now()) };
  }

  async capture(host: string, summary: string, options: CaptureOptions): Promise<Captured> {
    const { id } = this.#facts;
    const operation = ++this.operation;
    const snapshot = { id: `${id}-${operation}`, host };
    const request = { id, epoch: this.epoch, operation, snapshotId: snapshot.id, ...options };
    let unresponsive;
    try {
      unresponsive = await askHost(host, options.memory ? summary : `${summary} (disk only)`, (h) =>
        h.captureMachine(request),
      );
    } catch (error) {
      if (reasonFor(error).type === 'host-lost') this.host = undefined;
      throw error;
    }
    if (options.stop) this.host = undefined;
    return { snapshot, unresponsive };
  }

  async setEgress(egress: Egress | undefined): Promise<void> {
    if (this.host !== undefined) {
      const request = { id: this.#facts.id, epoch: this.epoch, operation: ++this.operation, egress };
      await askHost(this.host, 'Change the network policy', (h) => h.setEgress(request)).catch((error: unknown) => {
        if (reasonFor(error).type === 'host-lost') this.host = undefined;
        throw error;
      });
    }
    this.egress = egress;
  }

  isKnownTo(host: string): Promise<boolean> {
    return askHost(host, 'Is the machine there?', (h) => h.knowsMachine({ id: this.#facts.id, epoch: this.epoch }));
  }

  runsOn(host: string): Promise<boolean> {
    return askHost(host, 'Does the machine run?', (h) => h.runsMachine({ id: this.#facts.id, epoch: this.epoch }));
  }

  /** A sandbox with no machine needs no host for its end. A host that is lost ends its machines if it comes back. */
  async end(summary: string): Promise<void> {
    if (this.host !== undefined) {
      await askHost(this.host, summary, (h) => h.endSandbox({ id: this.#facts.id })).catch((error: unknown) => {
        if (reasonFor(error).type !== 'host-lost') throw error;
      });
    }
    if (this.hooks) await this.hooks.stop();
  }
}
