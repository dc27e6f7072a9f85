import { z } from 'zod';
import { WantedDrive } from '../drives.ts';
import type { Need } from '../hosts/placement.ts';
import { RegistryCredentials } from '../images/credentials.ts';
import { ContainerSettings } from '../images/settings.ts';
import { Vmm } from '../machine.ts';
import { SnapshotRef } from '../manifest.ts';
import { TeamId } from '../teams.ts';
import { StageStep } from './docker.ts';
import { FilesHash, type FilesOrigin } from './mounts.ts';
import { BuildSize } from './record.ts';

/** E2B's steps. Their variables are expanded when they run, and what they make belongs to the current user. */
export const E2bStep = z.discriminatedUnion('type', [
  /** Gives an image the account `user`. */
  z.object({ type: z.literal('E2B_ACCOUNT') }),
  z.object({ type: z.literal('E2B_RUN'), command: z.string(), user: z.string().optional() }),
  z.object({ type: z.literal('E2B_ENV'), variables: z.record(z.string(), z.string()) }),
  z.object({ type: z.literal('E2B_WORKDIR'), path: z.string() }),
  z.object({ type: z.literal('E2B_USER'), user: z.string() }),
  z.object({
    type: z.literal('E2B_COPY'),
    filesHash: FilesHash,
    source: z.string(),
    dest: z.string(),
    owner: z.string().optional(),
    mode: z.int().optional(),
  }),
]);
export type E2bStep = z.infer<typeof E2bStep>;

export const PlannedStep = z.object({
  /** What `reason.step` and log entries call it. */
  number: z.string(),
  /** For logs and histories, so it holds no variable's value. */
  title: z.string(),
  force: z.boolean(),
  action: z.union([StageStep, E2bStep]),
});
export type PlannedStep = z.infer<typeof PlannedStep>;
export type PlannedAction = PlannedStep['action'];
/** Those that need no registry. */
export type StepAction = Exclude<PlannedAction, { type: 'LOAD' }>;

export const ImageOrigin = z.union([
  z.object({ image: z.string(), credentials: RegistryCredentials.optional() }),
  z.object({ archive: FilesHash }),
]);
export type ImageOrigin = z.infer<typeof ImageOrigin>;

export const DiskOrigin = z.union([ImageOrigin, z.object({ scratch: z.literal(true) })]);
export type DiskOrigin = z.infer<typeof DiskOrigin>;

const PlannedDrive = WantedDrive.extend({ from: DiskOrigin });
type PlannedDrive = z.infer<typeof PlannedDrive>;

export const PlannedSource = z.union([
  DiskOrigin,
  /** `unflushed` says that some of the snapshot's files may be only in its memory. */
  z.object({ template: z.string(), snapshot: SnapshotRef, unflushed: z.boolean() }),
  z.object({ stage: z.int() }),
]);
export type PlannedSource = z.infer<typeof PlannedSource>;

/** Text for a shell, or a program and its arguments. */
export const Command = z.union([z.string(), z.array(z.string())]);
export type Command = z.infer<typeof Command>;

export const StartPlan = z.object({
  /** Whether the image's systemd starts before the command. */
  init: z.enum(['always', 'if-installed']).optional(),
  command: Command.optional(),
  readyCommand: Command.optional(),
  readyPort: z.int().optional(),
  /** If the command fails, the template is saved without it. */
  mayFail: z.literal(true).optional(),
});
export type StartPlan = z.infer<typeof StartPlan>;

/** All that a build is to do, whichever client asked. It holds secrets, so it is stored sealed and enters no history. */
export const BuildPlan = z.object({
  /** Whose caches and registry access it has. So it is identical to no other team's build. */
  teamId: TeamId.optional(),
  size: BuildSize,
  stages: z.array(z.object({ from: PlannedSource, steps: z.array(PlannedStep) })),
  /** They are attached after the last step. `inherited` stands for those of the template that it is built on. */
  drives: z.union([z.array(PlannedDrive).min(1), z.literal('inherited')]).optional(),
  start: StartPlan,
  settings: ContainerSettings.optional(),
  /** Whether the start command runs again even if no step has changed. */
  force: z.boolean(),
  /** Present if it only starts its one stage's template again, on a host that can restore what `vmm` saves. */
  boot: z.object({ vmm: Vmm.optional() }).optional(),
  /** The build's own id, if it has secrets, which are kept apart. So it is identical to no other build. */
  secretsOf: z.uuid().optional(),
});
export type BuildPlan = z.infer<typeof BuildPlan>;

function originsOf(action: PlannedAction): z.infer<typeof FilesOrigin>[] {
  if (action.type === 'E2B_COPY') return [{ filesHash: action.filesHash }];
  if (action.type === 'RUN') return (action.mounts ?? []).flatMap((mount) => ('from' in mount && mount.from) || []);
  return action.type === 'COPY' ? [action.from] : [];
}

export const sourceStagesOf = (action: PlannedAction): number[] => [
  ...new Set(originsOf(action).flatMap((from) => ('stage' in from ? from.stage : []))),
];

export const sourceStageOf = (action: PlannedAction): number | undefined => sourceStagesOf(action)[0];

export const ownDrivesOf = ({ drives }: BuildPlan): PlannedDrive[] => (Array.isArray(drives) ? drives : []);

export const filesHashesOf = (plan: BuildPlan): string[] => [
  ...new Set([
    ...[...plan.stages, ...ownDrivesOf(plan)].flatMap(({ from }) => ('archive' in from ? from.archive : [])),
    ...plan.stages
      .flatMap(({ steps }) => steps.flatMap(({ action }) => originsOf(action)))
      .flatMap((from) => ('filesHash' in from ? from.filesHash : [])),
  ]),
];

/** What a build needs of its host. A parent's memory counts only where it holds files that are not on its disk. */
export function needOf({ stages, size, vmm }: { stages: StageOutline[]; size: BuildSize; vmm?: Vmm }): Need {
  const [parent] = stages.flatMap(({ from }) => ('template' in from ? from : []));
  return { resources: size, snapshot: parent?.snapshot, boot: parent?.unflushed === false || undefined, vmm };
}

/** As much of a stage as its workflow needs. */
export interface StageOutline {
  /** Its place in the plan. */
  index: number;
  from:
    | { image: string }
    | { scratch: true }
    | { template: string; snapshot: SnapshotRef; unflushed: boolean }
    | { stage: number };
  steps: { number: string; title: string; sourceStage?: number }[];
}

function outlineSource(from: PlannedSource): StageOutline['from'] {
  if ('archive' in from) return { image: 'the uploaded archive' };
  return 'image' in from ? { image: from.image } : from;
}

/** The stages that the last one depends on, in order. Docker skips the others too. */
export function outlineOf({ stages }: BuildPlan): StageOutline[] {
  const needed = new Set<number | undefined>([stages.length - 1]);
  const outline: StageOutline[] = [];
  for (const [index, { from, steps: planned }] of [...stages.entries()].reverse()) {
    if (!needed.has(index)) continue;
    const steps = planned.map(({ number, title, action }) => ({ number, title, sourceStage: sourceStageOf(action) }));
    if ('stage' in from) needed.add(from.stage);
    for (const { sourceStage } of steps) needed.add(sourceStage);
    outline.unshift({ index, from: outlineSource(from), steps });
  }
  return outline;
}

export type DrivesOutline = 'inherited' | { id: string; from: StageOutline['from'] }[];

export const outlineDrives = ({ drives }: BuildPlan): DrivesOutline | undefined =>
  Array.isArray(drives) ? drives.map(({ id, from }) => ({ id, from: outlineSource(from) })) : drives;
