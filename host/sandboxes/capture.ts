import { randomUUID } from 'node:crypto';
import { rename } from 'node:fs/promises';
import type { Logger } from 'pino';
import { AenvError } from '../../domain/errors.ts';
import type { CaptureRequest } from '../../domain/hosts/requests.ts';
import { type Disks, formatOf, type Manifest, mapWritable, MIB } from '../../domain/manifest.ts';
import type { DiskSpace } from '../../store/disk-space.ts';
import type { Timed } from '../../util/timed.ts';
import type { Blocks } from '../layers/blocks.ts';
import type { LocalSnapshots } from '../snapshots/local.ts';
import type { Merger } from '../snapshots/merger.ts';
import { unlessCheckFails } from '../../util/timers.ts';
import { writableDisksOf } from './drives.ts';
import type { Guest } from './launcher.ts';
import type { MachineRecord } from './ledger.ts';

const FREEZE_TIMEOUT_MS = 120_000;
const ANSWER_TIMEOUT_MS = 10_000;
const TRIM_TIMEOUT_MS = 5_000;
const FULL_DISK_CHECK_MS = 3_000;
/** More than any one write of a guest, which waits if it does not fit above the reserve. */
const LARGEST_WRITE_BYTES = 8 * MIB;

const writesWait = (): AenvError =>
  new AenvError(
    'exhausted',
    "The host's disk is full, so the sandbox's writes cannot finish: kill it, or free some space.",
  );

export interface CaptureTools {
  blocks: Blocks;
  snapshots: LocalSnapshots;
  merger: Merger;
  diskSpace: () => DiskSpace;
  timed: Timed;
  logger: Logger;
}

export type SnapshotRequest = Pick<
  CaptureRequest,
  'id' | 'purpose' | 'snapshotId' | 'memory' | 'stop' | 'strict' | 'guest'
>;

export interface CaptureSubject {
  guest: Guest;
  record: MachineRecord;
  saveRecord(record: MachineRecord): Promise<void>;
  /** For a capture that nobody has asked for yet. Called once it is taken: gives its lasting id, or none to drop it. */
  confirm?: () => Promise<string | undefined>;
}

const within = (timeoutMs: number, message: string, work: Promise<void>): Promise<void> =>
  unlessCheckFails(work, timeoutMs, () => {
    throw new AenvError('failed', message);
  });

/** The guest is not trusted to answer. */
async function freeze({ agent, volumes }: Guest): Promise<void> {
  const over = new AbortController();
  const frozen = Promise.resolve(volumes?.flush(over.signal)).then(() => agent.freeze());
  await within(FREEZE_TIMEOUT_MS, 'The guest did not flush its file system in time.', frozen).finally(() =>
    over.abort(),
  );
}

const answers = ({ agent }: Guest): Promise<boolean> =>
  agent.setClock(AbortSignal.timeout(ANSWER_TIMEOUT_MS)).then(
    () => true,
    () => false,
  );

/** A guest or a server that does not answer in time must not keep a sandbox from being saved. */
function tryForVolumes({ logger }: CaptureTools, { name }: Guest, work: Promise<void>): Promise<void> {
  return within(ANSWER_TIMEOUT_MS, 'it took too long', work).catch((err: unknown) =>
    logger.warn({ err, machine: name }, 'saving a guest that may be busy in its volumes'),
  );
}

/** Firecracker's disk cannot discard, so deleted files would stay in its layers. Without an answer they do. */
async function dropDeletedFiles({ blocks, logger }: CaptureTools, { guest, record }: CaptureSubject): Promise<void> {
  const trims = writableDisksOf(guest.name, record).map(({ name, drive }) =>
    blocks
      .trimDisk(name, () => guest.agent.freeSpace(AbortSignal.timeout(TRIM_TIMEOUT_MS), drive))
      .catch((err: unknown) => logger.debug({ err, disk: name }, 'could not trim a disk')),
  );
  await Promise.all(trims);
}

/** Makes the top layer of each disk that the machine writes. If that fails, no seal is left under way. */
export async function sealDisks(blocks: Blocks, machine: string, disks: Disks): Promise<void> {
  const seals = writableDisksOf(machine, disks).flatMap(({ name, layers }) =>
    layers.slice(-1).map(({ id }) => blocks.sealDisk(name, id)),
  );
  await Promise.allSettled(seals);
  await Promise.all(seals);
}

function holdsWrites({ diskSpace }: CaptureTools): boolean {
  const { freeBytes, reserveBytes } = diskSpace();
  return freeBytes < reserveBytes + LARGEST_WRITE_BYTES;
}

/** A guest stops only once its writes are done. False if they wait for room, which may never come. */
function stopsInTime(tools: CaptureTools, stopping: Promise<void>): Promise<boolean> {
  return unlessCheckFails(Promise.allSettled([stopping]), FULL_DISK_CHECK_MS, () => {
    if (holdsWrites(tools)) throw writesWait();
  }).then(
    () => true,
    () => false,
  );
}

/** Lets a machine go on from wherever a capture left it. */
async function continueAfterCapture(guest: Guest, logger: Logger): Promise<void> {
  guest.volumes?.release();
  await guest.machine.resume();
  guest.agent.releaseOutput();
  // Not awaited, so that a guest that has hung cannot hold up its own kill or the host's start.
  for (const call of [guest.agent.thaw(), guest.agent.setClock()]) {
    call.catch((error: unknown) => logger.debug({ err: error, machine: guest.name }, 'the agent did not answer'));
  }
}

/** If the machine cannot go on, its end tells the owner so. One that this process has let go of is left to the next. */
const continueOrEnd = (guest: Guest, logger: Logger): Promise<void> =>
  continueAfterCapture(guest, logger).catch((error: unknown) =>
    error instanceof AenvError && error.kind === 'unavailable' ? undefined : guest.machine.kill(),
  );

/** Refuses captures until the machine has gone on. */
function stallUntil(goneOn: Promise<void>, guest: Guest, logger: Logger): void {
  guest.isStalled = true;
  goneOn
    .catch((err: unknown) => logger.warn({ err, machine: guest.name }, 'a machine could not go on'))
    .finally(() => (guest.isStalled = false));
}

/** An earlier process's stop may still wait for room. A worker's start must not, since only its kills can make room. */
export async function continueAdopted(tools: CaptureTools, guest: Guest): Promise<void> {
  const goneOn = continueOrEnd(guest, tools.logger);
  if (holdsWrites(tools) || !(await stopsInTime(tools, goneOn))) stallUntil(goneOn, guest, tools.logger);
  else await goneOn;
}

async function captureMemory(
  { snapshots }: CaptureTools,
  { guest, record }: CaptureSubject,
  snapshotId: string,
  owner: string | undefined,
): Promise<Manifest['memory']> {
  const layerId = randomUUID();
  const { captured = [], restored } = record;
  const inherited = new Set(restored?.layers.map(({ id }) => id));
  const basis = await guest.machine.capture({
    statePath: snapshots.statePath(snapshotId),
    layerId,
    previousUncertain: record.captured === undefined,
    previous: captured.slice(captured.findLastIndex(({ id }) => inherited.has(id)) + 1).map(({ id }) => id),
  });
  const below = { nothing: [], 'restored-image': record.restored?.layers, 'previous-capture': record.captured }[basis];
  if (!below) throw new Error(`the VMM captured a difference from its ${basis}, which this machine does not have`);
  return {
    layers: [...below, { id: layerId, owner }],
    vmm: guest.machine.vmm,
    modules: record.modules,
    volumes: record.volumes,
    stateSha256: await snapshots.stateDigest(snapshotId),
  };
}

/**
 * Saves a machine as a local snapshot. The intent is recorded first and the manifest last, so a process that takes over
 * can tell how far this got. The machine is left stopped only by a capture with `stop` that has worked.
 */
export function capture(tools: CaptureTools, subject: CaptureSubject, request: SnapshotRequest): Promise<void> {
  // Only a sandbox gives a purpose. A build keeps its layers as they are, because its cache knows them by their ids.
  const owner = request.purpose && request.id;
  const { captured, restored, capturing } = subject.record;
  if (owner === undefined || capturing) {
    return tools.snapshots.usage.during((use) => {
      // The record lets go of them while the capture is under way.
      use(captured?.map(({ id }) => id) ?? []);
      return takeSnapshot(tools, subject, request, owner);
    });
  }
  return tools.merger.shortening((shorten) => {
    const record = {
      ...subject.record,
      ...mapWritable(subject.record, shorten),
      captured: captured && shorten(captured),
      restored: restored && { ...restored, layers: shorten(restored.layers) },
    };
    return takeSnapshot(tools, { ...subject, record }, request, owner);
  });
}

async function takeSnapshot(
  tools: CaptureTools,
  subject: CaptureSubject,
  request: SnapshotRequest,
  owner: string | undefined,
): Promise<void> {
  const { blocks, snapshots, logger } = tools;
  const { guest, record } = subject;
  const { stop } = request;
  const phase = <T>(name: string, work: Promise<T>): Promise<T> => tools.timed(request.purpose ?? 'build', name, work);

  const goOn = (): Promise<void> => continueOrEnd(guest, logger);
  const stopGuest = async (): Promise<void> => {
    if (!request.memory) await phase('freeze', freeze(guest));
    else if (stop && guest.volumes) await phase('hold', tryForVolumes(tools, guest, guest.volumes.hold()));
    await phase('stop', guest.machine.pause());
  };

  if (guest.isStalled) throw writesWait();
  await guest.trusted;
  // Not awaited yet, so that a guest that answers at once adds nothing to a pause.
  const answered = request.purpose !== 'pause' || answers(guest);
  if ((request.strict ?? !request.memory) && !(await answered)) {
    throw new AenvError('unavailable', 'the guest does not answer, so the sandbox runs on; try again, or kill it.');
  }
  if (request.memory && guest.volumes) await phase('flush', tryForVolumes(tools, guest, guest.volumes.flush()));
  if (record.capturing) await sealDisks(blocks, guest.name, record);

  if (guest.machine.vmm.name === 'firecracker') await phase('trim', dropDeletedFiles(tools, subject));

  const disks = mapWritable(record, (chain) => [...chain, { id: randomUUID(), owner }]);
  const captured = request.memory ? undefined : record.captured;
  const saveIntent = (snapshotId: string): Promise<void> =>
    subject.saveRecord({ ...record, ...disks, captured, capturing: { snapshotId, stop } });
  try {
    await Promise.all([request.memory && stop && guest.agent.holdOutput(), saveIntent(request.snapshotId), answered]);
  } catch (error) {
    guest.agent.releaseOutput();
    throw error;
  }

  const stopping = stopGuest();
  if (!(await stopsInTime(tools, stopping))) {
    // The stop cannot be taken back, so the machine goes on once it has happened.
    stallUntil(stopping.then(goOn, goOn), guest, logger);
    throw writesWait();
  }

  let memory: Manifest['memory'];
  try {
    await stopping;
    await phase('disk', sealDisks(blocks, guest.name, { ...record, ...disks }));
    if (request.memory) memory = await phase('memory', captureMemory(tools, subject, request.snapshotId, owner));
    if (memory && !(await answered)) memory.unresponsive = true;
    const id = subject.confirm ? await subject.confirm() : request.snapshotId;
    if (id !== undefined) {
      if (id !== request.snapshotId) {
        await saveIntent(id);
        await rename(snapshots.statePath(request.snapshotId), snapshots.statePath(id));
      }
      const { resources } = record;
      const config = request.guest ?? record.guest;
      const createdAt = new Date().toISOString();
      await phase(
        'manifest',
        snapshots.save({ format: formatOf(disks), id, createdAt, resources, guest: config, ...disks, memory }),
      );
      if (stop) return;
    }
  } catch (error) {
    await goOn();
    throw error;
  }
  await goOn();
  await subject.saveRecord({ ...record, ...disks, captured: memory?.layers ?? captured, capturing: undefined });
}
