import type { DockerStep, InspectedImage } from '../../domain/builds/docker.ts';
import { isProxyArg } from '../../domain/builds/variables.ts';
import { type ContainerSettings, withChanges } from '../../domain/images/settings.ts';
import { argvOf, healthArgv, runArgv } from './commands.ts';
import { planCopy } from './copy.ts';
import { type MountScope, planRunFlags } from './mounts.ts';
import { type Instruction, invalid, jsonForm } from './parse.ts';
import { expand, splitWords, type Variables } from './words.ts';

const DEFAULT_PATH = '/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin';
const MAX_LABEL = 200;

/** What a stage hands down to one that starts from it. */
export interface StageState {
  env: Map<string, string>;
  /** Of an ARG and an ENV of one name the later holds, so these are only those that no ENV has followed. */
  args: Map<string, string>;
  shell: string[];
  entrypoint: string[];
  cmd: string[];
  health?: string[];
  /** The Dockerfile has named a command. An image's own, which is mostly a shell, is not started. */
  starts: boolean;
  /** What it changes of its image's, for an export. */
  settings?: ContainerSettings;
}

export const stateOf = ({ env, entrypoint, cmd, shell }: Omit<InspectedImage, 'image'>): StageState => ({
  env: new Map([['PATH', DEFAULT_PATH], ...Object.entries(env)]),
  args: new Map(),
  shell: shell?.length ? shell : ['/bin/sh', '-c'],
  entrypoint,
  cmd,
  starts: false,
});

export function commandsOf({ starts, entrypoint, cmd, health }: StageState): {
  startCmd?: string[];
  startMayFail?: true;
  readyCmd?: string[];
} {
  const argv = starts ? [...entrypoint, ...cmd] : [];
  return argv.length === 0 ? {} : { startCmd: argv, startMayFail: true, readyCmd: health?.length ? health : undefined };
}

/** The names of an ARG, each with its default as it is written. */
export function declaredArgs(rest: string, escape: string): [name: string, fallback: string | undefined][] {
  return splitWords(rest, escape).map((word) => {
    const [, name, fallback] = /^([^=]+)(?:=(.*))?$/s.exec(word) ?? [];
    if (name === undefined) throw invalid('ARG needs a name before "=".');
    return [name, fallback];
  });
}

function envPairs(rest: string, escape: string): [string, string][] {
  const words = splitWords(rest, escape);
  const [first = ''] = words;
  if (!first.includes('=') && words.length > 1) return [[first, rest.slice(first.length).trimStart()]];
  return words.map((word) => {
    const at = word.indexOf('=');
    if (at <= 0) throw invalid(`"${word}" is not name=value; put quotes around a value that has spaces.`);
    return [word.slice(0, at), word.slice(at + 1)];
  });
}

/** A label enters logs and histories, and a URL's user and query may be secrets. */
const withoutUrlSecrets = (text: string): string =>
  text.replace(/(:\/\/)(?:[^\s/?#]*@)?([^\s?#]*)(?:[?#]\S*?(?=",|["']?(?:\s|$)))?/g, '$1$2');

export function labelOf({ place, keyword, allFlags, rest: written, isTrigger }: Instruction): string {
  const rest = keyword === 'ADD' ? withoutUrlSecrets(written) : written;
  const flags = allFlags.map(([name, value]) => `--${name}${value && `=${value}`}`);
  const words = [place, ...(isTrigger ? ['ONBUILD'] : []), keyword, ...flags, rest];
  const label = words.join(' ').replace(/\s+/g, ' ');
  return label.length > MAX_LABEL ? `${label.slice(0, MAX_LABEL).toWellFormed()}…` : label;
}

export interface StageScope extends Omit<MountScope, 'variables'> {
  /** From `--build-arg`. */
  buildArgs: Variables;
  /** Declared before the first FROM. */
  globalArgs: Variables;
}

/** Turns one stage's instructions into steps, in order. */
export class Stage {
  readonly steps: DockerStep[] = [];
  readonly state: StageState;
  readonly #scope: StageScope;
  #hasCmd = false;

  constructor(inherited: StageState, scope: StageScope) {
    this.state = structuredClone(inherited);
    this.#scope = scope;
  }

  async apply(instruction: Instruction): Promise<void> {
    const { keyword, rest } = instruction;
    const { state, steps } = this;
    const { escape, uploads } = this.#scope;
    const label = labelOf(instruction);
    switch (keyword) {
      case 'RUN': {
        const flags = await planRunFlags(instruction, { ...this.#scope, variables: this.#variables() });
        steps.push({ type: 'RUN', label, argv: runArgv(instruction, state.shell), ...this.#runArgs(), ...flags });
        return;
      }
      case 'COPY':
      case 'ADD':
        for (const copy of await planCopy(instruction, { ...this.#scope, variables: this.#variables() })) {
          steps.push({ ...copy, label });
        }
        return;
      case 'ENV':
        steps.push({ type: 'ENV', label, variables: this.#setEnv(rest) });
        return;
      case 'WORKDIR':
        steps.push({ type: 'WORKDIR', label, path: this.#required(keyword, rest) });
        return;
      case 'USER':
        steps.push({ type: 'USER', label, user: this.#required(keyword, rest) });
        return;
      case 'VOLUME':
        // A container finds a folder there.
        for (const word of jsonForm(rest) ?? splitWords(rest, escape)) {
          const [from, path] = [{ filesHash: await uploads.addItems([]) }, this.#required(keyword, word)];
          steps.push({ type: 'COPY', label, from, sources: ['.'], dest: `/${path}/`.replace(/\/+/g, '/') });
          this.#describe({ volumes: [path] });
        }
        return;
      case 'ARG':
        return this.#declare(rest);
      default:
        return this.#configure(instruction);
    }
  }

  #describe(changes: ContainerSettings): void {
    this.state.settings = withChanges(this.state.settings ?? {}, changes);
  }

  /** EXPOSE, LABEL and STOPSIGNAL change nothing in a sandbox, and MAINTAINER nothing at all. */
  #configure(instruction: Instruction): void {
    const { keyword, rest } = instruction;
    const { state } = this;
    if (keyword === 'SHELL') {
      state.shell = jsonForm(rest) ?? [];
      if (state.shell.length === 0) throw invalid('SHELL takes a JSON array, such as ["/bin/bash", "-c"].');
    } else if (keyword === 'CMD') {
      state.cmd = argvOf(rest, state.shell);
      state.starts = this.#hasCmd = true;
      this.#describe({ cmd: state.cmd });
    } else if (keyword === 'ENTRYPOINT') {
      state.entrypoint = argvOf(rest, state.shell);
      state.starts = true;
      if (!this.#hasCmd) state.cmd = [];
      this.#describe({ entrypoint: state.entrypoint, cmd: state.cmd });
    } else if (keyword === 'HEALTHCHECK') {
      state.health = healthArgv(instruction, state.shell);
    } else if (keyword === 'EXPOSE') {
      const ports = splitWords(rest, this.#scope.escape).flatMap((word) => this.#literal(word).match(/\S+/g) ?? []);
      this.#describe({ exposedPorts: ports.map((port) => (port.includes('/') ? port.toLowerCase() : `${port}/tcp`)) });
    } else if (keyword === 'LABEL') {
      const pairs = envPairs(rest, this.#scope.escape);
      this.#describe({
        labels: Object.fromEntries(pairs.map(([key, value]) => [this.#literal(key), this.#literal(value)])),
      });
    } else if (keyword === 'STOPSIGNAL') {
      this.#describe({ stopSignal: this.#literal(rest) });
    }
  }

  #variables(): Variables {
    return new Map([...this.state.env, ...this.state.args]);
  }

  #literal(word: string): string {
    return expand(word, { variables: this.#variables(), escape: this.#scope.escape });
  }

  #required(keyword: string, word: string): string {
    const value = this.#literal(word);
    if (value === '') throw invalid(`${keyword} ${word} is empty; set its variable with ARG or ENV in this stage.`);
    return value;
  }

  /** Every value sees the variables as they were before the instruction. */
  #setEnv(rest: string): Record<string, string> {
    const pairs = envPairs(rest, this.#scope.escape).map(
      ([name, value]) => [this.#required('ENV', name), this.#literal(value)] as const,
    );
    for (const [name, value] of pairs) {
      this.state.env.set(name, value);
      this.state.args.delete(name);
    }
    return Object.fromEntries(pairs);
  }

  #declare(rest: string): void {
    const { buildArgs, globalArgs, escape } = this.#scope;
    for (const [name, fallback] of declaredArgs(rest, escape)) {
      const value = buildArgs.get(name) ?? (fallback === undefined ? globalArgs.get(name) : this.#literal(fallback));
      if (value !== undefined) this.state.args.set(name, value);
    }
  }

  #runArgs(): { buildArgs: Record<string, string>; overrides?: Record<string, string> } {
    const { args, env } = this.state;
    const proxies = [...this.#scope.buildArgs]
      .filter(([name, value]) => isProxyArg(name) && value !== '')
      .flatMap(([name, value]) => [name.toLowerCase(), name.toUpperCase()].map((it) => [it, value] as const));
    // A proxy's variable that an ARG declares is part of the cache key, which in `buildArgs` it would not be.
    const isOverride = ([name]: [string, string]): boolean => env.has(name) || isProxyArg(name);
    const overrides = [...args].filter(isOverride);
    return {
      buildArgs: Object.fromEntries([...proxies, ...[...args].filter((arg) => !isOverride(arg))]),
      // The step is its own cache key, which an empty field would change.
      overrides: overrides.length > 0 ? Object.fromEntries(overrides) : undefined,
    };
  }
}
