import type {
  Advance,
  Builder,
  FinishAnswer,
  NeedsBoot,
  StageState,
  StepAnswer,
  StepRequest,
} from '../host/builds/builder.ts';
import type { Attachment } from '../host/builds/drives.ts';
import type { LongWork } from './build-work.ts';
import { activity, workflowIdOf } from './define.ts';

export type { Advance, Attachment, NeedsBoot, StageState };

interface Derivation {
  buildId: string;
  snapshotId: string;
  parentId: string;
}

export interface BuildStepActivities {
  bootBuildMachine(request: { id: string; snapshotId: string; templateId: string }): Promise<void>;
  inheritDisk(request: Derivation): Promise<void>;
  growDisk(request: Derivation): Promise<void>;
  attachDrives(request: Attachment): Promise<void>;
  runBuildStep(request: StepRequest): Promise<StepAnswer>;
  startTemplate(request: Advance): Promise<FinishAnswer>;
  cacheBuildStep(request: { snapshotId: string; cacheKey: string }): Promise<void>;
  forgetBuild(request: { buildId: string }): Promise<void>;
  storeTemplate(request: { snapshotId: string; cacheKey: string }): Promise<void>;
}

export const createBuildStepActivities = (builder: Builder, long: LongWork): BuildStepActivities => ({
  bootBuildMachine: activity((request, context) => builder.boot(workflowIdOf(context), request)),
  inheritDisk: long(({ buildId, snapshotId, parentId }) => builder.inherit(buildId, snapshotId, parentId)),
  growDisk: long(({ buildId, snapshotId, parentId }) => builder.grow(buildId, snapshotId, parentId)),
  attachDrives: long((request) => builder.attachDrives(request)),
  runBuildStep: long((request) => builder.step(request)),
  startTemplate: long((request) => builder.finish(request)),
  cacheBuildStep: long(({ snapshotId, cacheKey }) => builder.cacheStep(snapshotId, cacheKey)),
  forgetBuild: long(({ buildId }) => builder.forget(buildId)),
  // It holds all of the build's work, so it is tried longer whatever the failure.
  storeTemplate: long(({ snapshotId, cacheKey }) => builder.cacheSnapshot(snapshotId, cacheKey), { attempts: 50 }),
});
