import { unsealEgress } from '../../domain/egress.ts';
import { AenvError } from '../../domain/errors.ts';
import type { StartRequest } from '../../domain/hosts/requests.ts';
import { StoreOutage } from '../../store/outage.ts';
import type { Pool } from '../pools/pool.ts';
import type { PreparedMachine } from '../pools/prepared-machine.ts';
import { stale } from './failures.ts';
import type { LaunchOptions } from './launcher.ts';
import { type Entry, isBuild, type MachineRecord } from './ledger.ts';
import { withEnv } from './running.ts';
import type { RunningMachines, RunningMachinesTools } from './running-machines.ts';

const START_TIMEOUT_MS = 600_000;
/** A guest that did not answer at its pause may only have been busy, so it gets a try. */
const SECOND_CHANCE_MS = 20_000;

const unresponsive = (): AenvError =>
  new AenvError(
    'conflict',
    'The guest did not answer when it was paused, and still does not; resume it with memory: false',
  );

export interface StartsOptions extends RunningMachinesTools {
  pool: Pool;
  /** Present if this is the host's first process since a reboot. */
  reboot?: { host: string; at: number };
}

/** Takes sandboxes from a snapshot to a running machine. The caller holds the sandbox's turn. */
export class Starts {
  readonly #options: StartsOptions;
  readonly #machines: RunningMachines;
  readonly #starting = new Map<string, PreparedMachine>();

  constructor(options: StartsOptions, machines: RunningMachines) {
    this.#options = options;
    this.#machines = machines;
  }

  /** The sandboxes whose machines do not run yet. */
  get underWay(): Pick<ReadonlyMap<string, unknown>, 'has' | 'keys'> {
    return this.#starting;
  }

  abort(id: string): void {
    this.#starting.get(id)?.abort(stale(id));
  }

  /** Makes the machine, lets it run and records it. A failure gives back its room. */
  async launch(entry: Entry, request: StartRequest): Promise<MachineRecord> {
    const { admission, ledger, logger, pool, reboot, secret, snapshots } = this.#options;
    const { id } = entry;
    // The ledger waits for no disk, so this machine may have run and taken writes that a second one would lack.
    if (reboot && request.repeated && (request.askedAt ?? Infinity) < reboot.at) {
      throw new AenvError('host-lost', `Host ${reboot.host} went down while the sandbox was starting.`);
    }
    const wanted = { ...request, waking: request.purpose === 'wake' };
    const prepared = pool.take({ ...wanted, launchOptions: () => this.#launchOptions(entry, request) });
    let timer = setTimeout(
      () => prepared.abort(new AenvError('failed', 'The guest did not answer in time.')),
      START_TIMEOUT_MS,
    );
    this.#starting.set(id, prepared);
    const letNetworkGo = this.#options.hooks?.keep(request);
    try {
      const manifest = await prepared.manifest;
      const { resources, memory, disk, guest: config } = manifest;
      if (memory?.unresponsive) {
        clearTimeout(timer);
        timer = setTimeout(() => prepared.abort(unresponsive()), SECOND_CHANCE_MS);
      }
      // A build's second machine needs no room, or builds that each hold one could wait for each other.
      const regardless = isBuild(entry)
        ? !request.waitsForRoom || this.#hasMachineOf(entry.owner)
        : request.returning === true;
      admission.admit(id, resources, { regardless, waking: wanted.waking, whileDraining: isBuild(entry) });
      pool.noteDemand(request);
      const guestConfig = withEnv(secret, manifest, request.sealedEnv);
      const egress = unsealEgress(secret, request);
      const volumes = request.volumeMounts ?? (memory?.volumes && []);
      const starting = prepared.run(id, { egress, volumes, init: !memory && config.init && !isBuild(entry) });
      // A build has no client that would give up, so it waits for the store.
      const guest = await (isBuild(entry) ? starting : snapshots.unlessOutage(manifest, starting));
      const continues = memory !== undefined && request.purpose !== 'start' && request.purpose !== 'rollback';
      const machine: MachineRecord = {
        name: guest.name,
        epoch: request.epoch,
        startedAt: Date.now(),
        idleSeconds: request.idleSeconds,
        checkpoints: request.checkpoints,
        recordOutput: request.recordOutput,
        opening: request.checkpoints && !continues,
        teamId: request.teamId,
        templateId: request.templateId,
        unsecured: request.unsecured,
        ingress: request.ingress,
        egress: request.egress,
        volumes,
        slot: guest.slot.index,
        resources,
        guest: guestConfig,
        disk,
        drives: manifest.drives,
        modules: guest.modules,
        restored: memory && { snapshotId: prepared.snapshotId, layers: memory.layers },
        captured: memory?.layers ?? [],
      };
      await ledger.put({ ...entry, machine, pausedAs: undefined });
      const { steps } = this.#machines.add(entry, guest, machine);
      if (request.epoch > 1) void steps?.inherit({ keepsProcesses: continues });
      // The rollback that it returns from may have left a checkpoint, which must not stay the newest.
      if (request.returning) steps?.checkpoint().catch(() => undefined);
      return machine;
    } catch (error) {
      admission.leave(id);
      const givenBack = pool.giveBack(prepared);
      // A machine whose reads wait for the store may not end before that is back.
      if (error instanceof StoreOutage) givenBack.catch((err: unknown) => logger.warn({ err }, 'clean-up failed'));
      else await givenBack;
      throw error;
    } finally {
      clearTimeout(timer);
      letNetworkGo?.();
      this.#starting.delete(id);
    }
  }

  /** No earlier checkpoint stands for a machine that is new, rolled back or booted, so its start is held for one. */
  async open({ id, rollbackTo }: StartRequest): Promise<void> {
    const { ledger } = this.#options;
    const live = this.#machines.get(id);
    await live?.steps?.open(rollbackTo);
    const entry = ledger.get(id);
    if (!live || !entry?.machine?.opening) return;
    await ledger.put({ ...entry, machine: { ...entry.machine, opening: undefined } });
    live.isClosed = false;
  }

  async #launchOptions(entry: Entry, request: StartRequest): Promise<LaunchOptions> {
    const { kernelArguments: added = [], ...options } =
      (!isBuild(entry) && (await this.#options.hooks?.lend(request))) || {};
    return { ...options, kernelArguments: [...(request.kernelArguments ?? []), ...added] };
  }

  #hasMachineOf(owner: string): boolean {
    return this.#options.ledger
      .all()
      .some((entry) => entry.owner === owner && this.#machines.get(entry.id) !== undefined);
  }
}
