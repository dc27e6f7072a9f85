// Turns the bodies that start a build, E2B's and the CLI's, into a plan.
import { z } from 'zod';
import { BuildDrives, DockerBuild, type StageStep, type LoadedImage } from '../../domain/builds/docker.ts';
import { FilesHash } from '../../domain/builds/mounts.ts';
import {
  type Command,
  type DiskOrigin,
  type E2bStep,
  type PlannedSource,
  type PlannedStep,
  sourceStageOf,
  sourceStagesOf,
  StartPlan,
} from '../../domain/builds/plan.ts';
import { BASE_STEP } from '../../domain/builds/record.ts';
import { EMPTY_IMAGE, wantedDrive } from '../../domain/drives.ts';
import { AenvError } from '../../domain/errors.ts';
import { RegistryCredentials } from '../../domain/images/credentials.ts';
import { parseImageReference, quoted } from '../../domain/images/reference.ts';
import { describeIssues } from '../../domain/record.ts';
import type { ClusterSecret } from '../../domain/secrets.ts';
import { type Build, parseTemplateReference } from '../../domain/template.ts';
import { parse } from '../http/errors.ts';
import type { Work } from './builds.ts';
import type { TeamCatalog } from './team-catalog.ts';

const DEFAULT_IMAGE = 'e2bdev/base';
const MAX_STEPS = 1000;
const MAX_TITLE_LENGTH = 120;

const SdkStep = z.object({
  type: z
    .string()
    .toUpperCase()
    .pipe(z.enum(['RUN', 'COPY', 'ADD', 'ENV', 'ARG', 'WORKDIR', 'USER']))
    .describe('RUN, COPY, ADD, ENV, ARG, WORKDIR or USER'),
  args: z.array(z.string()).min(1),
  force: z.boolean().nullish(),
  filesHash: z.string().nullish(),
});
type SdkStep = z.infer<typeof SdkStep>;

const SdkBuild = z.object({
  fromImage: z.string().nullish(),
  fromTemplate: z.string().nullish(),
  fromImageRegistry: RegistryCredentials.nullish(),
  steps: z.array(SdkStep).nullish(),
  startCmd: z.string().nullish(),
  readyCmd: z.string().nullish(),
  force: z.boolean().nullish(),
  attachedDrives: BuildDrives.nullish(),
  stages: z.never().optional(),
});

/** A body with `stages` is the CLI's, and a failure names the fields of the kind that was meant. */
export const StartBody = z.union([SdkBuild, DockerBuild], {
  error: ({ input, errors }) => describeIssues(new z.ZodError(errors[Number('stages' in Object(input))] ?? [])),
});

const invalid = (message: string): AenvError => new AenvError('invalid', message);

function shortened(title: string): string {
  const line = title.replace(/\s+/g, ' ').trim();
  return line.length > MAX_TITLE_LENGTH ? `${line.slice(0, MAX_TITLE_LENGTH).toWellFormed()}…` : line;
}

function checkVariables(variables: Record<string, string>, where: string): void {
  if (Object.entries(variables).every(([name, value]) => /^[^=\0]+$/.test(name) && !value.includes('\0'))) return;
  throw invalid(`${where}: a variable's name must not be empty or hold "=", and nothing may hold NUL.`);
}

function imageSource(image: string, credentials?: RegistryCredentials | null): DiskOrigin {
  if (image === EMPTY_IMAGE) return { scratch: true };
  parseImageReference(image);
  return { image, credentials: credentials ?? undefined };
}

function e2bAction({ type, args, filesHash }: SdkStep, where: string): E2bStep {
  const [first = '', second = '', owner, mode] = args;
  if (type === 'ENV' || type === 'ARG') {
    if (args.length % 2 !== 0) throw invalid(`${where}: ${type} takes names and values in pairs.`);
    const pairs = args.flatMap((name, at) => (at % 2 === 0 ? [[name, args[at + 1] ?? ''] as const] : []));
    const variables = Object.fromEntries(pairs);
    checkVariables(variables, where);
    return { type: 'E2B_ENV', variables };
  }
  if (first === '') throw invalid(`${where}: the first argument of ${type} is empty.`);
  if (type === 'RUN') return { type: 'E2B_RUN', command: first, user: second || undefined };
  if (type === 'WORKDIR') return { type: 'E2B_WORKDIR', path: first };
  if (type === 'USER') return { type: 'E2B_USER', user: first };

  const hash = FilesHash.safeParse(filesHash).data;
  if (hash === undefined || second === '') throw invalid(`${where}: ${type} needs a destination and a filesHash.`);
  if (mode && !/^0?[0-7]{1,4}$/.test(mode)) throw invalid(`${where}: the mode ${quoted(mode)} is not octal.`);
  const permissions = mode ? parseInt(mode, 8) : undefined;
  return {
    type: 'E2B_COPY',
    filesHash: hash,
    source: first,
    dest: second,
    owner: owner || undefined,
    mode: permissions,
  };
}

function e2bSteps(steps: SdkStep[], forceAll: boolean): PlannedStep[] {
  let force = forceAll;
  return steps.map((step, index) => {
    const number = String(index + 1);
    const action = e2bAction(step, `Step ${number}`);
    const words =
      action.type === 'E2B_ENV' ? Object.keys(action.variables) : step.args.slice(0, 'dest' in action ? 2 : 1);
    force ||= step.force ?? false;
    return { number, title: shortened(`[${number}/${steps.length}] ${step.type} ${words.join(' ')}`), force, action };
  });
}

const startOf = (command?: Command | null, readyCommand?: Command | null, readyPort?: number): StartPlan => ({
  command: command || undefined,
  readyCommand: readyCommand || undefined,
  readyPort,
});

/** As on E2B. */
const WITH_SERVICES: StartPlan = { init: 'if-installed' };

async function findParent(template: string, visible: TeamCatalog): Promise<Build> {
  const reference = parseTemplateReference(template);
  const parent = (reference && (await visible.resolve(reference)))?.build;
  if (!parent) throw new AenvError('not-found', `The base template ${quoted(template)} was not found.`);
  return parent;
}

const parentSource = (template: string, { snapshot, sandboxId }: Build): PlannedSource => ({
  template,
  snapshot,
  unflushed: sandboxId !== undefined,
});

const credentialsOf = (login: LoadedImage['login']): RegistryCredentials | undefined =>
  login && parse(RegistryCredentials, { type: 'registry', ...login });

/** A list that is given, even an empty one, replaces the parent's. */
export function drivesFor(given: BuildDrives | null | undefined, parent?: Build): Work['drives'] {
  if (!given) return parent?.resources.drives && 'inherited';
  const drives = given.map(({ source, ...fields }) => ({
    ...wantedDrive(fields),
    from: 'image' in source ? imageSource(source.image, credentialsOf(source.login)) : source,
  }));
  return drives.length > 0 ? drives : undefined;
}

async function sdkWork(body: z.infer<typeof SdkBuild>, visible: TeamCatalog, secret: ClusterSecret): Promise<Work> {
  const { fromImage, fromTemplate, fromImageRegistry, startCmd, readyCmd } = body;
  const forceAll = body.force ?? false;
  const steps = e2bSteps(body.steps ?? [], forceAll);
  const force = steps.at(-1)?.force ?? forceAll;
  if (!fromTemplate) {
    const title = 'Add the account "user"';
    const account: PlannedStep = { number: BASE_STEP, title, force: forceAll, action: { type: 'E2B_ACCOUNT' } };
    const from = imageSource(fromImage || DEFAULT_IMAGE, fromImageRegistry);
    return {
      stages: [{ from, steps: [account, ...steps] }],
      drives: drivesFor(body.attachedDrives),
      start: { ...WITH_SERVICES, ...startOf(startCmd, readyCmd) },
      force,
    };
  }

  if (fromImage || fromImageRegistry)
    throw invalid('fromTemplate: cannot be given with fromImage or fromImageRegistry');
  const parent = await findParent(fromTemplate, visible);
  const { sealedStart } = parent;
  const inherited = sealedStart === undefined ? {} : secret.decrypt(sealedStart, StartPlan);
  const start = startCmd
    ? startOf(startCmd, readyCmd)
    : { ...inherited, ...(readyCmd && { readyCommand: readyCmd, mayFail: undefined }) };
  const stages = [{ from: parentSource(fromTemplate, parent), steps }];
  return { stages, drives: drivesFor(body.attachedDrives, parent), start: { ...start, ...WITH_SERVICES }, force };
}

function dockerTitle(step: StageStep): string {
  if (step.type !== 'ENV') return step.label;
  // The label may quote the values.
  return `${/^\S+:\d+ /.exec(step.label)?.[0] ?? ''}ENV ${Object.keys(step.variables).join(' ')}`;
}

function checkStep(step: StageStep, title: string): void {
  for (const { image, login } of step.type === 'LOAD' ? step.images : []) imageSource(image, credentialsOf(login));
  if (step.type === 'ENV') checkVariables(step.variables, title);
  if (sourceStagesOf(step).length > 1) throw invalid(`${title}: the mounts of a step can name only one stage.`);
  if (step.type === 'COPY' && 'filesHash' in step.from && (step.parents || step.exclude)) {
    throw invalid(`${title}: parents and exclude are only for a copy from a stage.`);
  }
}

/** With the template that the stage descends from, if any. `parents` has those of the stages before it. */
async function stageSource(
  { from, login }: DockerBuild['stages'][number],
  visible: TeamCatalog,
  parents: (Build | undefined)[],
): Promise<{ source: PlannedSource; parent?: Build }> {
  if ('stage' in from) return { source: from, parent: parents[from.stage] };
  if (!('template' in from)) return { source: 'image' in from ? imageSource(from.image, credentialsOf(login)) : from };
  const parent = await findParent(from.template, visible);
  return { source: parentSource(from.template, parent), parent };
}

async function dockerWork(build: DockerBuild, visible: TeamCatalog): Promise<Work> {
  const { stages, init, startCmd, startMayFail, readyCmd, readyPort, settings, secrets, force = false } = build;
  let count = 0;
  const planned: Work['stages'] = [];
  const parents: (Build | undefined)[] = [];
  for (const [index, stage] of stages.entries()) {
    const { from, steps } = stage;
    const used = ['stage' in from ? from.stage : undefined, ...steps.map(sourceStageOf)];
    if (used.some((stage = -1) => stage >= index)) throw invalid(`stages.${index}: can use only the stages before it`);
    // A build's host is chosen for one parent.
    if ('template' in from && index > 0) throw invalid(`stages.${index}: only the first can start from a template`);
    const { source, parent } = await stageSource(stage, visible, parents);
    parents.push(parent);
    planned.push({
      from: source,
      steps: steps.map((action) => {
        const title = shortened(dockerTitle(action)) || action.type;
        checkStep(action, title);
        return { number: String(++count), title, force, action };
      }),
    });
  }
  const start = {
    ...startOf(startCmd, readyCmd, readyPort),
    mayFail: startMayFail || undefined,
    init: init ? ('always' as const) : undefined,
  };
  return { stages: planned, drives: drivesFor(build.attachedDrives, parents.at(-1)), start, settings, force, secrets };
}

export async function workOf(
  body: z.infer<typeof StartBody>,
  visible: TeamCatalog,
  secret: ClusterSecret,
): Promise<Work> {
  const work = body.stages ? await dockerWork(body, visible) : await sdkWork(body, visible, secret);
  if (work.stages.flatMap(({ steps }) => steps).length <= MAX_STEPS) return work;
  throw invalid(`A build has at most ${MAX_STEPS} steps; join some of them.`);
}
