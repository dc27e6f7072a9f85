// Turns a Dockerfile into the stages that the server builds.
import type { DockerBuild, DockerStep, InspectedImage } from '../../domain/builds/docker.ts';
import { literalPattern } from '../../domain/builds/patterns.ts';
import { isProxyArg } from '../../domain/builds/variables.ts';
import { AenvError } from '../../domain/errors.ts';
import type { Uploads } from '../client/uploads.ts';
import type { BuildContext } from './context.ts';
import { allowFlags, type Dockerfile, type Instruction, invalid, parseTrigger, placed } from './parse.ts';
import { commandsOf, declaredArgs, Stage, type StageState, stateOf } from './stage.ts';
import { expand, splitWords, type Variables } from './words.ts';

const PLATFORM = { PLATFORM: 'linux/amd64', OS: 'linux', ARCH: 'amd64', VARIANT: '' };

/** The arguments that Docker defines itself. */
export const PLATFORM_ARGS: Variables = new Map(
  Object.entries(PLATFORM).flatMap(([key, value]) => ['BUILD', 'TARGET'].map((side) => [side + key, value] as const)),
);

export const isOwnPlatform = (platform: string): boolean =>
  /^((linux\/)?(amd64|x86_64)(\/v[1-3]?)?|linux)?$/i.test(platform);

type PlannedStage = DockerBuild['stages'][number];

export interface PlanOptions {
  context: BuildContext;
  uploads: Uploads;
  inspect: (image: string) => Promise<InspectedImage & Pick<PlannedStage, 'login'>>;
  buildArgs?: Variables;
  /** Replaces the image that the template's stage descends from. */
  image?: string;
  /** The stage that becomes the template. @default the last */
  target?: string;
}

/** A FROM and the instructions up to the next. */
interface Section {
  from: Instruction;
  base: string;
  name?: string;
  body: Instruction[];
  triggers: Instruction[];
}

interface Planned {
  index: number;
  state: StageState;
}

/** How a stage begins. `triggers` are its parent's ONBUILD instructions. */
type Start = Omit<PlannedStage, 'steps'> & { state: StageState; triggers: Instruction[] };

async function at<T>({ place, keyword, isTrigger }: Instruction, work: () => T | Promise<T>): Promise<T> {
  try {
    return await work();
  } catch (error) {
    throw placed(isTrigger ? `${place}: ONBUILD ${keyword}` : place, error);
  }
}

class Planner {
  readonly #stages: PlannedStage[] = [];
  readonly #sections: Section[] = [];
  readonly #globalArgs = new Map(PLATFORM_ARGS);
  /** Undefined while a section is being planned. */
  readonly #planned = new Map<Section, Planned | undefined>();
  readonly #copiedImages = new Map<string, number>();
  readonly #file: Dockerfile;
  readonly #options: PlanOptions;
  readonly #buildArgs: Variables;
  #replaced: Section | undefined;

  constructor(file: Dockerfile, options: PlanOptions) {
    this.#file = file;
    this.#options = options;
    this.#buildArgs = options.buildArgs ?? new Map();
  }

  async plan(): Promise<DockerBuild> {
    for (const instruction of this.#file.instructions) await at(instruction, () => this.#read(instruction));
    const { target, image } = this.#options;
    const last = target === undefined ? this.#sections.at(-1) : this.#named(target);
    if (this.#sections.length === 0) throw invalid(`${this.#file.name} has no FROM; begin it with one.`);
    if (!last) throw invalid(`${this.#file.name} has no stage "${target ?? ''}"; check --target.`);
    if (image !== undefined) this.#replaced = this.#rootOf(last);
    const { state } = await this.#build(last);
    return { stages: this.#stages, ...commandsOf(state), settings: state.settings };
  }

  #global(word: string): string {
    return expand(word, { variables: this.#globalArgs, escape: this.#file.escape });
  }

  #read(instruction: Instruction): void {
    const { keyword, rest, isTrigger } = instruction;
    const current = this.#sections.at(-1);
    if (keyword === 'FROM') this.#sections.push(this.#section(instruction));
    else if (current) (isTrigger ? current.triggers : current.body).push(instruction);
    else if (keyword !== 'ARG' || isTrigger) throw invalid(`${keyword} stands before the first FROM; move it below.`);
    else {
      for (const [name, fallback] of declaredArgs(rest, this.#file.escape)) {
        const value = this.#buildArgs.get(name) ?? (fallback && this.#global(fallback));
        if (value !== undefined) this.#globalArgs.set(name, value);
      }
    }
  }

  #section(from: Instruction): Section {
    allowFlags(from, 'platform');
    const [base = '', as, name, ...extra] = splitWords(from.rest, this.#file.escape);
    if (as !== undefined && (as.toUpperCase() !== 'AS' || !/^[a-z][\w.-]*$/i.test(name ?? '') || extra.length > 0)) {
      throw invalid('write FROM image, or FROM image AS name, where the name begins with a letter.');
    }
    if (name && this.#named(name)) throw invalid(`there is a stage "${name}" already; rename one.`);
    return { from, base: this.#global(base), name: name?.toLowerCase(), body: [], triggers: [] };
  }

  #named(name: string, among = this.#sections): Section | undefined {
    return among.find((section) => section.name === name.toLowerCase());
  }

  #parentOf(section: Section): Section | undefined {
    return this.#named(section.base, this.#sections.slice(0, this.#sections.indexOf(section)));
  }

  #rootOf(section: Section): Section {
    const parent = this.#parentOf(section);
    return parent ? this.#rootOf(parent) : section;
  }

  /** Plans what a section needs and then the section, so a stage that nothing needs is never built. */
  async #build(section: Section): Promise<Planned> {
    const known = this.#planned.get(section);
    if (known) return known;
    if (this.#planned.has(section)) throw invalid('this stage would need itself; copy from an earlier one.');
    this.#planned.set(section, undefined);

    const { state, triggers, ...source } = await at(section.from, () => this.#start(section));
    const stage = new Stage(state, {
      context: this.#options.context,
      uploads: this.#options.uploads,
      escape: this.#file.escape,
      buildArgs: this.#buildArgs,
      globalArgs: this.#globalArgs,
      stageOf: (name) => this.#stageOf(name),
      gather: (sources) => this.#gather(sources, section.from.place),
    });
    for (const instruction of [...triggers, ...section.body]) await at(instruction, () => stage.apply(instruction));
    const planned = { index: this.#stages.push({ ...source, steps: stage.steps }) - 1, state: stage.state };
    this.#planned.set(section, planned);
    return planned;
  }

  async #start(section: Section): Promise<Start> {
    const platform = this.#global(section.from.flags.get('platform') ?? '');
    if (!isOwnPlatform(platform)) {
      throw new AenvError('unsupported', `sandboxes are linux/amd64, not ${platform}; remove --platform.`);
    }
    const parent = this.#parentOf(section);
    if (parent) {
      const { index, state } = await this.#build(parent);
      return { from: { stage: index }, state, triggers: parent.triggers };
    }
    const name = section === this.#replaced ? (this.#options.image ?? '') : section.base;
    const { onBuild = [], ...start } = await this.#image(name);
    return { ...start, triggers: onBuild.flatMap((text) => parseTrigger(text, section.from.place)) };
  }

  async #image(name: string): Promise<Omit<Start, 'triggers'> & { onBuild?: string[] }> {
    if (name === '') throw invalid('the image name is empty; declare its ARG above the first FROM, with a value.');
    if (name === 'scratch') return { from: { image: name }, state: stateOf({ env: {}, entrypoint: [], cmd: [] }) };
    const { image, login, ...config } = await this.#options.inspect(name);
    return { from: { image }, login, state: stateOf(config), onBuild: config.onBuild };
  }

  #gather(sources: { stage: number; source: string }[], place: string): number {
    const steps = sources.map(({ stage, source }, index): DockerStep => {
      const label = `${place} Gather a mount from another stage`;
      return { type: 'COPY', label, from: { stage }, sources: [literalPattern(source)], dest: `/${index}` };
    });
    return this.#stages.push({ from: { image: 'scratch' }, steps }) - 1;
  }

  /** `name` is a stage's name or number, or else an image. */
  async #stageOf(name: string): Promise<number> {
    const isNumber = /^\d+$/.test(name);
    const section = isNumber ? this.#sections[Number(name)] : this.#named(name);
    if (section) return (await this.#build(section)).index;
    if (isNumber) throw invalid(`there is no stage ${name}; the first is 0.`);
    let index = this.#copiedImages.get(name);
    if (index === undefined) {
      const { from, login } = await this.#image(name);
      index = this.#stages.push({ from, login, steps: [] }) - 1;
      this.#copiedImages.set(name, index);
    }
    return index;
  }
}

export const planBuild = (file: Dockerfile, options: PlanOptions): Promise<DockerBuild> =>
  new Planner(file, options).plan();

/** The names that no ARG declares, which are most likely misspelled. `triggers` are the images' ONBUILD. */
export function unusedArgs(
  { instructions, escape }: Dockerfile,
  buildArgs: Variables,
  triggers: string[] = [],
): string[] {
  const declared = [
    ...instructions.flatMap(({ keyword, rest }) => (keyword === 'ARG' ? rest : [])),
    ...triggers.flatMap((text) => /^\s*ARG\s(.*)/is.exec(text)?.[1] ?? []),
  ].flatMap((rest) => splitWords(rest, escape).map((word) => word.split('=')[0]));
  return [...buildArgs.keys()].filter((name) => !declared.includes(name) && !isProxyArg(name));
}
