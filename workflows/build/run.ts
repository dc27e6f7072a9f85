import { log, setCurrentDetails, sleep, uuid4 } from '@temporalio/workflow';
import type { Advance, Attachment, NeedsBoot, StageState } from '../../activities/build-steps.ts';
import type { SealedImage } from '../../activities/images.ts';
import { type DrivesOutline, needOf, type StageOutline } from '../../domain/builds/plan.ts';
import { BASE_STEP, type BuildProduct, type BuildSize, FINAL_STEP } from '../../domain/builds/record.ts';
import { EMPTY_IMAGE } from '../../domain/drives.ts';
import { withoutDigest } from '../../domain/images/reference.ts';
import { detailsOf } from '../../domain/labels.ts';
import type { Vmm } from '../../domain/machine.ts';
import { askHost, reasonFor, refusal } from '../calls.ts';
import { findHost } from '../placing.ts';
import { askAnyHost } from './any-worker.ts';
import { pullLayers } from './images.ts';

const MAX_DEATHS_PER_STEP = 3;
/** Each restart of the worker costs a boot. So many can only mean that the step itself brings the worker down. */
const MAX_BOOTS_PER_STEP = 50;
const MAX_LOST_HOSTS = 3;
const ROOM_TIMEOUT_MS = 30 * 60_000;
const FIRST_ROOM_RETRY_MS = 500;
const LAST_ROOM_RETRY_MS = 15_000;

export interface BuildInput {
  buildId: string;
  templateId: string;
  host: string;
  stages: StageOutline[];
  drives?: DrivesOutline;
  size: BuildSize;
  /** As in `Need`. */
  vmm?: Vmm;
}

/** The work of one build on its host. Each finished step is a snapshot there, so a lost machine costs only one step. */
export class Run {
  /** What is under way, for the report of a failure. */
  current: { number: string; title?: string } = { number: BASE_STEP };
  readonly #input: BuildInput;
  readonly #images = new Map<number, SealedImage>();
  readonly #driveImages = new Map<number, SealedImage>();
  readonly #stages = new Map<number, StageState>();
  readonly #machines = new Set<string>();
  #host: string;
  /** The snapshot of the template that it is built on, with all its files on its disks. */
  #parentId = '';
  #caching = Promise.resolve();
  #operation = 0;

  constructor(input: BuildInput) {
    this.#input = input;
    this.#host = input.host;
  }

  /** Pins each image, and returns their digests. */
  async resolveImages(): Promise<string[]> {
    const { buildId, stages } = this.#input;
    for (const { index: stage, from } of stages) {
      if (!('image' in from)) continue;
      this.#images.set(stage, await askAnyHost(`Resolve ${from.image}`, (h) => h.resolveImage({ buildId, stage })));
    }
    for (const [drive, { from }] of this.#ownDrives.entries()) {
      if (!('image' in from)) continue;
      this.#driveImages.set(
        drive,
        await askAnyHost(`Resolve ${from.image}`, (h) => h.resolveImage({ buildId, drive })),
      );
    }
    return [...this.#images.values(), ...this.#driveImages.values()].map(({ digest }) => digest);
  }

  /** If its host is lost it begins again on another, where the cache gives it the steps that had been stored. */
  async build(): Promise<BuildProduct> {
    for (let lost = 0; ; lost++) {
      try {
        return await this.#buildHere();
      } catch (error) {
        if (reasonFor(error).type !== 'host-lost' || lost === MAX_LOST_HOSTS) throw error;
      }
      await this.#caching;
      this.#machines.clear();
      this.#stages.clear();
      this.#host = await findHost(needOf(this.#input));
    }
  }

  /** Ends the machines, waits until the finished steps are cached, and drops their snapshots. */
  async cleanUp(): Promise<void> {
    if (this.#operation === 0) return;
    await this.#endMachines();
    await this.#caching;
    await askHost(this.#host, 'Clean up', (h) => h.forgetBuild({ buildId: this.#input.buildId }));
  }

  get #ownDrives(): Exclude<DrivesOutline, string> {
    return Array.isArray(this.#input.drives) ? this.#input.drives : [];
  }

  async #buildHere(): Promise<BuildProduct> {
    // First, so that a drive that cannot be made fails the build before its steps have run.
    const drives = await this.#makeDrives();
    let state: StageState = { snapshotId: '' };
    for (const stage of this.#input.stages) {
      this.#enter({ number: BASE_STEP });
      state = await this.#begin(stage);
      this.#stages.set(stage.index, state);
      for (const [index, step] of stage.steps.entries()) await this.#step(stage.index, index, step);
    }
    this.#enter({ number: FINAL_STEP, title: 'Starting the template' });
    return this.#finish(state, this.#input.drives === 'inherited' ? this.#parentId : drives);
  }

  async #makeDrives(): Promise<Attachment['from']> {
    const { buildId } = this.#input;
    const made: Attachment['from'] = [];
    for (const [drive, { id }] of this.#ownDrives.entries()) {
      this.#enter({ number: BASE_STEP, title: `Drive ${JSON.stringify(id)}` });
      const [image, { snapshotId }] = [this.#driveImages.get(drive), this.#next()];
      const layers = await pullLayers(this.#host, { buildId, drive }, image?.layers ?? []);
      await askHost(this.#host, 'Size the drive', (h) =>
        h.saveDriveDisk({ buildId, drive, snapshotId, layers, image }),
      );
      made.push({ snapshotId, image: image ? `${withoutDigest(image.name)}@${image.digest}` : EMPTY_IMAGE });
    }
    return made;
  }

  #enter(step: Run['current']): void {
    this.current = step;
    setCurrentDetails(detailsOf({ State: 'building', Step: step.title ?? step.number, Host: this.#host }));
  }

  async #begin({ index: stage, from }: StageOutline): Promise<StageState> {
    const { buildId } = this.#input;
    if ('stage' in from) {
      // The machine goes with the disk that it is about to change.
      const parent = this.#stateOf(from.stage);
      this.#stages.set(from.stage, { snapshotId: parent.snapshotId });
      return parent;
    }
    const { snapshotId } = this.#next();
    if ('template' in from) {
      const parentId = from.unflushed ? await this.#flush(from.snapshot.id) : from.snapshot.id;
      this.#parentId = parentId;
      await askHost(this.#host, `Take the disk of ${from.template}`, (h) =>
        h.inheritDisk({ buildId, snapshotId, parentId }),
      );
    } else {
      const image = this.#images.get(stage);
      const layers = await pullLayers(this.#host, { buildId, stage }, image?.layers ?? []);
      await askHost(this.#host, 'Size the disk', (h) => h.saveImageDisk({ buildId, snapshotId, layers, image }));
    }
    return { snapshotId };
  }

  /** Restores a sandbox's snapshot, so that what it had not yet written reaches its disk. */
  async #flush(parentId: string): Promise<string> {
    const { templateId } = this.#input;
    const id = await this.#startMachine((id) =>
      askHost(this.#host, 'Restore the snapshot', (h) =>
        h.startMachine({ id, epoch: 1, snapshotId: parentId, templateId, waitsForRoom: true }),
      ),
    );
    const capture = { id, epoch: 1, ...this.#next(), memory: false, stop: true };
    await askHost(this.#host, 'Flush its disk', (h) => h.captureMachine(capture));
    return capture.snapshotId;
  }

  async #step(stage: number, step: number, outline: StageOutline['steps'][number]): Promise<void> {
    this.#enter(outline);
    const own = this.#stateOf(stage);
    const source = outline.sourceStage === undefined ? undefined : this.#stateOf(outline.sourceStage);
    const { snapshotId, cacheKey } = await this.#advance(own, source, async (advance) => {
      const answer = await askHost(this.#host, outline.title, (h) =>
        h.runBuildStep({ ...advance, stage, step, source }),
      );
      return 'boot' in answer ? answer : { ...answer, snapshotId: advance.snapshotId };
    });
    own.snapshotId = snapshotId;
    if (cacheKey === undefined) return;
    this.#caching = this.#caching
      .then(() => askHost(this.#host, `Cache ${outline.title}`, (h) => h.cacheBuildStep({ snapshotId, cacheKey })))
      .catch((error: unknown) => log.warn('a step was not cached', { reason: reasonFor(error).message }));
  }

  async #finish(state: StageState, drives: Attachment['from']): Promise<BuildProduct> {
    const { buildId, size } = this.#input;
    if (size.minFreeMiB) {
      const request = { buildId, parentId: state.snapshotId, snapshotId: this.#next().snapshotId };
      await askHost(this.#host, 'Grow the disk', (h) => h.growDisk(request));
      state.snapshotId = request.snapshotId;
    }
    if (this.#input.drives) {
      const request = { buildId, parentId: state.snapshotId, snapshotId: this.#next().snapshotId, from: drives };
      await askHost(this.#host, 'Attach the drives', (h) => h.attachDrives(request));
      state.snapshotId = request.snapshotId;
    }
    const { snapshotId, resources, cacheKey } = await this.#advance(state, undefined, (advance) =>
      askHost(this.#host, 'Start the template and take its snapshot', (h) => h.startTemplate(advance)),
    );
    await this.#endMachines();
    await this.#caching;
    if (cacheKey !== undefined) {
      await askHost(this.#host, 'Make the snapshot durable', (h) => h.storeTemplate({ snapshotId, cacheKey }));
    }
    return { snapshot: { id: snapshotId, host: this.#host }, resources };
  }

  /** Work that is cached needs no machine, so one is booted only when the host asks for it. */
  async #advance<Done extends object>(
    own: StageState,
    source: StageState | undefined,
    work: (advance: Advance) => Promise<Done | NeedsBoot>,
  ): Promise<Done> {
    const { buildId, templateId } = this.#input;
    for (let boots = 0, deaths = 0; ; boots++) {
      const answer = await work({ buildId, from: own, ...this.#next() });
      if (!('boot' in answer)) return answer;
      if (answer.died && ++deaths === MAX_DEATHS_PER_STEP)
        throw refusal('failed', 'its machine keeps ending; give it more memory');
      if (boots === MAX_BOOTS_PER_STEP) throw refusal('failed', `host ${this.#host} keeps interrupting it`);
      const [wanted, other] = answer.boot === 'source' && source ? [source, own] : [own, source];
      wanted.machineId = undefined;
      await this.#endMachines((other ?? this.#nextSource())?.machineId);
      wanted.machineId = await this.#startMachine((id) =>
        askHost(this.#host, wanted === own ? 'Boot' : 'Boot the stage to copy from', (h) =>
          h.bootBuildMachine({ id, snapshotId: wanted.snapshotId, templateId }),
        ),
      );
    }
  }

  /** The stage that will be copied from next, whose machine is worth keeping. So a build has at most two. */
  #nextSource(): StageState | undefined {
    const steps = this.#input.stages.flatMap((stage) => stage.steps);
    const at = steps.findIndex((step) => step === this.current);
    const coming = at < 0 ? [] : steps.slice(at);
    return this.#stages.get(coming.find(({ sourceStage }) => sourceStage !== undefined)?.sourceStage ?? -1);
  }

  async #endMachines(except?: string): Promise<void> {
    for (const id of [...this.#machines].filter((id) => id !== except)) {
      await askHost(this.#host, 'End the machine', (h) => h.endSandbox({ id }));
      this.#machines.delete(id);
    }
  }

  /** Waits while the host is full, and returns the machine's id. A refusal is final for an id, so each try has its own. */
  async #startMachine(start: (id: string) => Promise<unknown>): Promise<string> {
    const deadline = Date.now() + ROOM_TIMEOUT_MS;
    for (let delay = FIRST_ROOM_RETRY_MS; ; delay = Math.min(2 * delay, LAST_ROOM_RETRY_MS)) {
      const id = uuid4().replaceAll('-', '').slice(0, 20);
      this.#machines.add(id);
      try {
        await start(id);
        return id;
      } catch (error) {
        if (reasonFor(error).type !== 'exhausted' || Date.now() > deadline) throw error;
      }
      this.#machines.delete(id);
      await sleep(Math.ceil(delay * (0.5 + Math.random())), { summary: 'Wait for room on the host' });
    }
  }

  #next(): { operation: number; snapshotId: string } {
    const operation = ++this.#operation;
    return { operation, snapshotId: `${this.#input.buildId}-${operation}` };
  }

  #stateOf(stage: number): StageState {
    const state = this.#stages.get(stage);
    if (!state) throw refusal('invalid', `stage ${stage} does not come before this one`);
    return state;
  }
}
