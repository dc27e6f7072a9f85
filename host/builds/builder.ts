import { sourceStageOf, type PlannedAction } from '../../domain/builds/plan.ts';
import { type BuildSize, FINAL_STEP } from '../../domain/builds/record.ts';
import { AenvError } from '../../domain/errors.ts';
import { withChanges } from '../../domain/images/settings.ts';
import type { Resources } from '../../domain/machine.ts';
import { type GuestConfig, type Manifest, MIB } from '../../domain/manifest.ts';
import { type Owned, scopeOf } from '../../domain/teams.ts';
import { AgentError, isAgentError } from '../agent/errors.ts';
import {
  addedVariables,
  cacheDisk,
  cachedPart,
  cacheKey,
  containerSettings,
  diskOf,
  layerIdsOf,
  saveDisk,
  saveResized,
  withVariables,
} from './disks.ts';
import { attachDrives, type Attachment } from './drives.ts';
import { type GuestAccess, residueOf, type Settings, type StepContext } from './guest.ts';
import { startInit } from './init.ts';
import { stepInputs } from './inputs.ts';
import { loadImages } from './load.ts';
import { Masker } from './masking.ts';
import type { StepInputs } from './mounts.ts';
import { startTemplate } from './start.ts';
import { runStep, type StepEffect } from './steps.ts';
import type { BuildTools } from './tools.ts';

/** A machine whose steps have filled more of its memory than this would make a needlessly large snapshot. */
const MAX_REUSED_MEMORY_BYTES = 192 * MIB;
const MAX_FREE_SPACE_PAGES = 1000;

/** A stage's disk so far, and the machine that was last known to have it. */
export interface StageState {
  snapshotId: string;
  machineId?: string;
}

export interface Advance {
  buildId: string;
  from: StageState;
  /** The snapshot to make. */
  snapshotId: string;
  /** Rises with each call of one build. */
  operation: number;
}

export interface StepRequest extends Advance {
  stage: number;
  step: number;
  /** The stage that the step copies from. */
  source?: StageState;
}

/** The work needs a newly booted machine, with the stage's own disk or with the one that it copies from. */
export interface NeedsBoot {
  boot: 'own' | 'source';
  /** The last one ended under the work, which may be the work's own doing. */
  died?: boolean;
}

/** With `cacheKey`, the result is new and should be cached. */
export type StepAnswer = NeedsBoot | { cacheKey?: string };
export type FinishAnswer = NeedsBoot | { snapshotId: string; resources: Resources; cacheKey?: string };

interface IdleBuilder {
  layerIds: string;
  residue: string;
  isFresh: boolean;
  /** Its free memory still holds what was mounted, so it must not become the template's. */
  hadMounts?: boolean;
}

/** Runs the steps of builds in machines that their workflows have started. Every call is safe to repeat. */
export class Builder {
  readonly #tools: BuildTools;
  /** Machines that hold nothing but a known disk. One that a crash or a failure may have left half-way is not here. */
  readonly #idle = new Map<string, IdleBuilder>();

  constructor(tools: BuildTools) {
    this.#tools = tools;
  }

  async boot(owner: string, request: { id: string; snapshotId: string; templateId: string }): Promise<void> {
    const { supervisor, snapshots } = this.#tools;
    await supervisor.start(owner, { ...request, epoch: 1, waitsForRoom: true });
    const guest = this.#guestOf(request.id);
    if (!guest) return;
    const layerIds = layerIdsOf(await snapshots.load(request.snapshotId));
    this.#idle.set(request.id, { layerIds, residue: await residueOf(guest), isFresh: true });
    guest.signal.addEventListener('abort', () => this.#idle.delete(request.id));
  }

  /** Saves another template's disk at the build's size. */
  async inherit(buildId: string, snapshotId: string, parentId: string): Promise<void> {
    const { size, boot } = await this.#tools.builds.plan(buildId);
    const from = diskOf(await this.#tools.snapshots.load(parentId));
    // A template's top layer has what its start command wrote, such as lock files, and nothing else.
    if (boot) from.disk = from.disk.slice(0, -1);
    if ((size.diskMiB ?? from.diskMiB) === from.diskMiB) return saveDisk(this.#tools, snapshotId, from, size);
    await saveResized(this.#tools, { snapshotId, size }, from, { diskMiB: size.diskMiB });
  }

  async grow(buildId: string, snapshotId: string, parentId: string): Promise<void> {
    const { size } = await this.#tools.builds.plan(buildId);
    const from = diskOf(await this.#tools.snapshots.load(parentId));
    await saveResized(this.#tools, { snapshotId, size }, from, { minFreeMiB: size.minFreeMiB, keepLarger: true });
  }

  attachDrives(attachment: Attachment): Promise<void> {
    return attachDrives(this.#tools, attachment);
  }

  async step(request: StepRequest): Promise<StepAnswer> {
    const { builds, cache, snapshots, secret, logs } = this.#tools;
    const { buildId, snapshotId } = request;
    const plan = await builds.plan(buildId);
    const step = plan.stages[request.stage]?.steps[request.step];
    if (!step) throw new AenvError('failed', `Build ${buildId} has no such step.`);
    const from = await snapshots.load(request.from.snapshotId);
    const source = request.source && (await snapshots.load(request.source.snapshotId));
    // A step's result also depends on its team's uploads, secrets, logins and cache mounts.
    const key = cacheKey(secret, diskOf(from), [
      cachedPart(step.action),
      source && layerIdsOf(source),
      ...scopeOf(plan),
    ]);
    if (await snapshots.find(snapshotId)) return { cacheKey: key };

    return logs.during(buildId, step.number, async (log): Promise<StepAnswer> => {
      const cached = step.force ? undefined : await cache.disk(key);
      if (cached) {
        log.write(`CACHED ${step.title}`);
        // Another image may have the same layers.
        const { origin, sealedSettings } = from.guest;
        await saveDisk(
          this.#tools,
          snapshotId,
          { ...cached, guest: { ...cached.guest, origin, sealedSettings } },
          plan.size,
        );
        return {};
      }
      const own = this.#holding(request.from, from);
      const other = source && request.source && this.#holding(request.source, source);
      if (!own) return { boot: 'own' };
      if (sourceStageOf(step.action) !== undefined && !other) return { boot: 'source' };

      log.write(step.title);
      const secrets = await builds.secrets(plan);
      const inputs = stepInputs(this.#tools, {
        buildId,
        plan,
        secrets,
        stage: (other ?? own).guest,
        stageDisk: source,
      });
      const done = await this.#occupy(own.id, [own.guest, other?.guest], async () => {
        const effect = await new Masker(secrets.values()).during(log, (log) =>
          this.#run({ ...own.guest, settings: this.#settingsOf(from), log }, step.action, inputs, plan),
        );
        if (effect.hadMounts) await this.#wipeFreeSpace(own.id, own.guest);
        await this.#saveStep(request, own, from, effect, plan.size);
        // A later step could read the secret from its memory, so the machine is not used again.
        if (effect.sawSecret) return;
        // Under Docker nothing but files passes from one step to the next, so what was left ends with its machine.
        if (effect.wrote && (await residueOf(own.guest)) !== own.residue) return;
        const layerIds = layerIdsOf(await snapshots.load(snapshotId));
        this.#idle.set(own.id, {
          layerIds,
          residue: own.residue,
          isFresh: own.isFresh && !effect.wrote,
          hadMounts: own.hadMounts ?? effect.hadMounts,
        });
      });
      if (done) return { cacheKey: key };
      log.write('The machine ended during this step, which starts again.', 'warn');
      return { boot: 'own', died: true };
    });
  }

  /** Runs the start command, and takes the snapshot that sandboxes start from. */
  async finish(request: Advance): Promise<FinishAnswer> {
    const { builds, cache, snapshots, supervisor, secret, logs, platform } = this.#tools;
    const { buildId, snapshotId, operation } = request;
    const plan = await builds.plan(buildId);
    const from = await snapshots.load(request.from.snapshotId);
    const { resources } = from;
    const drives = resources.drives ? [resources.drives, layerIdsOf(from)] : [];
    const work = [resources.cpuCount, resources.memoryMiB, plan.start, platform, ...scopeOf(plan), ...drives];
    const settings = withChanges(containerSettings(secret, from.guest), plan.settings ?? {});
    const key = cacheKey(secret, diskOf(from), [...work, settings, from.guest.origin?.image?.replace(/:[^/@]*@/, '@')]);
    if (await snapshots.find(snapshotId)) return { snapshotId, resources, cacheKey: key };

    return logs.during(buildId, FINAL_STEP, async (log): Promise<FinishAnswer> => {
      const cached = plan.force ? undefined : await cache.snapshot(key);
      // A command that has failed may work now, and if it does not, this build's log must say so too.
      if (cached && !cached.guest.startFailed) {
        log.write('CACHED the snapshot');
        return { snapshotId: cached.id, resources };
      }
      const own = this.#holding(request.from, from);
      if (!own || own.hadMounts || !(own.isFresh || (await this.#isLight(own.guest)))) return { boot: 'own' };
      const done = await this.#occupy(own.id, [own.guest], async () => {
        const context = { ...own.guest, settings: this.#settingsOf(from), log };
        const init = (await startInit(context, plan.start.init)) || undefined;
        // A command that ran when the template was built must run at every size and on every host.
        const start = plan.boot ? { ...plan.start, mayFail: from.guest.startFailed } : plan.start;
        const hasFailed = await new Masker((await builds.secrets(plan)).values()).during(log, (log) =>
          startTemplate({ ...context, log }, start),
        );
        log.write('Taking the snapshot');
        const capture = { id: own.id, epoch: 1, operation, snapshotId, memory: true, stop: true };
        const guest = {
          ...from.guest,
          init,
          startFailed: hasFailed || undefined,
          sealedSettings: secret.encrypt(settings),
        };
        await supervisor.capture({ ...capture, guest });
      });
      return done ? { snapshotId, resources, cacheKey: key } : { boot: 'own', died: true };
    });
  }

  cacheStep(snapshotId: string, key: string): Promise<void> {
    return cacheDisk(this.#tools, snapshotId, key);
  }

  /** Makes the template's snapshot durable, and lets an equal build find it. */
  async cacheSnapshot(snapshotId: string, key: string): Promise<void> {
    const { persister, cache, stopping } = this.#tools;
    await persister.uploadLayers(snapshotId, stopping);
    await persister.publishManifest(snapshotId);
    await cache.saveSnapshot(key, snapshotId);
  }

  /** Drops the snapshots that a build has left on this host alone. The cache names the layers that are worth keeping. */
  async forget(buildId: string): Promise<void> {
    const { snapshots } = this.#tools;
    for (const id of await snapshots.notDurable()) if (id.startsWith(`${buildId}-`)) await snapshots.remove(id);
  }

  /** Keeps what a step has deleted, such as its mounts' content, out of its layer. */
  async #wipeFreeSpace(id: string, { agent, signal }: GuestAccess): Promise<void> {
    const { blocks, supervisor } = this.#tools;
    const disk = supervisor.find(id)?.diskName;
    if (disk === undefined) throw new AgentError('disconnected', 'The machine has ended.');
    // The guest chooses the answers, so their number is bounded.
    for (let page = 0, from: number | undefined = 0; from !== undefined; page++) {
      if (page === MAX_FREE_SPACE_PAGES) throw new AenvError('failed', 'its free space is in too many pieces.');
      const start: number = from;
      await blocks.wipeDisk(disk, async () => {
        const { ranges, next } = await agent.freeSpaceFrom(start, signal);
        from = next;
        return ranges;
      });
    }
  }

  async #run(context: StepContext, action: PlannedAction, inputs: StepInputs, plan: Owned): Promise<StepEffect> {
    const { registry, pullers } = this.#tools;
    return action.type === 'LOAD'
      ? loadImages(context, action, registry.for(await pullers.now(plan)))
      : runStep(context, action, inputs);
  }

  async #saveStep(
    { snapshotId, operation }: Advance,
    { id }: { id: string },
    from: Manifest,
    { wrote, user, workdir = from.guest.workdir, variables }: StepEffect,
    size: BuildSize,
  ): Promise<void> {
    const { secret, supervisor } = this.#tools;
    const guest: GuestConfig = {
      ...(variables ? withVariables(secret, from.guest, variables) : from.guest),
      user: user ?? from.guest.user,
      workdir: workdir ?? undefined,
    };
    if (wrote) await supervisor.capture({ id, epoch: 1, operation, snapshotId, memory: false, stop: false, guest });
    else await saveDisk(this.#tools, snapshotId, { ...diskOf(from), guest }, size);
  }

  /** Returns false if the work failed because one of `guests` ended. */
  async #occupy(id: string, guests: (GuestAccess | undefined)[], work: () => Promise<void>): Promise<boolean> {
    this.#idle.delete(id);
    try {
      await work();
      return true;
    } catch (error) {
      if (isAgentError(error, 'disconnected') || guests.some((guest) => guest?.signal.aborted)) return false;
      throw error;
    }
  }

  #holding(
    { machineId: id }: StageState,
    disk: Manifest,
  ): (IdleBuilder & { id: string; guest: GuestAccess }) | undefined {
    if (id === undefined) return undefined;
    const [idle, guest] = [this.#idle.get(id), this.#guestOf(id)];
    return guest && idle?.layerIds === layerIdsOf(disk) ? { ...idle, id, guest } : undefined;
  }

  #guestOf(id: string): GuestAccess | undefined {
    const sandbox = this.#tools.supervisor.find(id);
    return sandbox && { agent: sandbox.agent, signal: sandbox.gone };
  }

  async #isLight({ agent, signal }: GuestAccess): Promise<boolean> {
    const sample = await agent.metrics(signal).catch(() => undefined);
    return sample !== undefined && sample.memUsed + sample.memCache <= MAX_REUSED_MEMORY_BYTES;
  }

  #settingsOf({ guest }: Manifest): Settings {
    const { user, workdir, env } = guest;
    return { user, workdir, env: { ...env, ...addedVariables(this.#tools.secret, guest) } };
  }
}
