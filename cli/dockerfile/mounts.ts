// The flags of RUN.
import { posix } from 'node:path';
import { MAX_MOUNTS, type Mount } from '../../domain/builds/mounts.ts';
import { AenvError } from '../../domain/errors.ts';
import type { CopyScope } from './copy.ts';
import { allowFlags, flagValues, type Instruction, invalid } from './parse.ts';
import { csvFields, expand, unquoted } from './words.ts';

const ALIASES = new Map(
  Object.entries({ src: 'source', dst: 'target', destination: 'target', readonly: 'ro', readwrite: 'rw' }),
);
const SWITCHES = ['ro', 'rw', 'required'];
const COMMON = ['type', 'target', 'ro'];
/** Docker takes an `id` on any mount. */
const OPTIONS: Record<Mount['type'], string[]> = {
  bind: [...COMMON, 'id', 'from', 'source'],
  cache: [...COMMON, 'id', 'from', 'source', 'sharing', 'mode', 'uid', 'gid'],
  tmpfs: [...COMMON, 'id', 'size'],
  secret: [...COMMON, 'id', 'source', 'env', 'required', 'mode', 'uid', 'gid'],
};

export interface MountScope extends CopyScope {
  /** Makes a stage that holds each of these at `/0`, `/1` and so on, and returns its index. */
  gather: (sources: { stage: number; source: string }[]) => number;
}

type Options = Map<string, string>;

const isType = (type: string): type is Mount['type'] => Object.hasOwn(OPTIONS, type);

function isOn(key: string, value: string): boolean {
  if (!/^([01tf]|true|false)$/i.test(value)) throw invalid(`--mount: ${key} must be true or false.`);
  return /^[1t]/i.test(value);
}

function optionsOf(written: string, { variables, escape }: MountScope): Options {
  const options: Options = new Map();
  for (const field of csvFields(unquoted(written))) {
    const [name = '', ...rest] = field.split('=');
    const key = ALIASES.get(name.toLowerCase()) ?? name.toLowerCase();
    if (rest.length === 0 && !SWITCHES.includes(key)) throw invalid(`--mount: write "${field}" as key=value.`);
    const value = rest.length === 0 ? 'true' : expand(rest.join('='), { variables, escape });
    if (key === 'rw') options.set('ro', String(!isOn(name, value)));
    else if (value !== '') options.set(key, value);
  }
  return options;
}

function ownership(options: Options, defaultMode: string): { mode: number; uid: number; gid: number } {
  const mode = options.get('mode') ?? defaultMode;
  if (!/^0*[0-7]{1,4}$/.test(mode)) throw invalid('--mount: mode must be octal, such as 0755.');
  const idOf = (key: string): number => {
    const text = options.get(key) ?? '0';
    if (!/^\d+$/.test(text) || Number(text) >= 2 ** 32 - 1) throw invalid(`--mount: ${key} must be a number.`);
    return Number(text);
  };
  return { mode: parseInt(mode, 8), uid: idOf('uid'), gid: idOf('gid') };
}

/** Undefined stands for the kernel's own limit. */
function bytesOf(size = '0'): number | undefined {
  const [, amount, unit = ''] = /^(\d+(?:\.\d+)?) ?(?:([kmgt])i?)?b?$/i.exec(size) ?? [];
  const bytes = Math.floor(Number(amount) * 1024 ** ['', 'k', 'm', 'g', 't'].indexOf(unit.toLowerCase()));
  if (!Number.isSafeInteger(bytes)) throw invalid('--mount: size must be bytes, or a number such as 64m.');
  return bytes || undefined;
}

function secretMount(options: Options): Mount {
  const [source, given, env] = [options.get('source'), options.get('target'), options.get('env')];
  if (source !== undefined && options.has('id')) throw invalid('--mount: a secret takes an id or a source, not both.');
  const id = options.get('id') ?? source ?? posix.basename(given ?? '');
  if (id === '') throw invalid('--mount: a secret needs an id or a target.');
  if (env?.includes('=')) throw invalid('--mount: env must be the name of a variable.');
  const target = given ?? (env === undefined ? `/run/secrets/${posix.basename(id)}` : undefined);
  const required = isOn('required', options.get('required') ?? 'false');
  return { type: 'secret', id, target, env, required, ...ownership(options, '400') };
}

async function fromContext(
  source: string,
  { context, uploads }: MountScope,
): Promise<{ from: { filesHash: string }; source: string }> {
  const { path, stats, content } = await context.get(source);
  if (stats.isDirectory()) return { from: { filesHash: await uploads.addItems(content) }, source: '.' };
  return { from: { filesHash: await uploads.addItems([{ name: 'file', path, stats }]) }, source: 'file' };
}

async function mountOf(written: string, scope: MountScope): Promise<Mount> {
  const options = optionsOf(written, scope);
  const type = options.get('type')?.toLowerCase() ?? 'bind';
  if (type === 'ssh') {
    const remedy = 'pass a key with --secret, and mount it with type=secret';
    throw new AenvError('unsupported', `--mount=type=ssh is not supported, since a build reaches no agent; ${remedy}.`);
  }
  if (!isType(type)) throw invalid(`--mount: the type must be bind, cache, secret or tmpfs, not "${type}".`);
  const other = [...options.keys()].find((key) => !OPTIONS[type].includes(key));
  if (other !== undefined) throw invalid(`--mount: type=${type} has no option "${other}"; remove it.`);
  if (type === 'secret') return secretMount(options);

  const target = options.get('target');
  if (target === undefined) throw invalid('--mount needs a target; add target=/path.');
  const place = { target, readOnly: isOn('ro', options.get('ro') ?? String(type === 'bind')) };
  if (type === 'tmpfs') return { type, ...place, bytes: bytesOf(options.get('size')) };

  const [name, source] = [options.get('from'), posix.join('/', options.get('source') ?? '')];
  const from = name === undefined ? undefined : { stage: await scope.stageOf(name) };
  if (type === 'bind') return { type, ...place, ...(from ? { from, source } : await fromContext(source, scope)) };
  // Each step has a copy of its own, so none sees another's writes half done, whichever is asked for.
  if (!/^(shared|private|locked)$/i.test(options.get('sharing') ?? 'shared')) {
    throw invalid('--mount: sharing must be shared, private or locked.');
  }
  const id = options.get('id') ?? posix.normalize(target).replace(/(.)\/$/, '$1');
  return { type, ...place, id, from, source, ...ownership(options, '755') };
}

/** A step reads from one stage, so what comes from several is first gathered in a new one. */
function fromOneStage(mounts: Mount[], { gather }: MountScope): Mount[] {
  const readers = mounts.flatMap((mount) =>
    'from' in mount && mount.from && 'stage' in mount.from ? { mount, ...mount.from, source: mount.source } : [],
  );
  if (new Set(readers.map(({ stage }) => stage)).size < 2) return mounts;
  const from = { stage: gather(readers) };
  return mounts.map((mount) => {
    const index = readers.findIndex((reader) => reader.mount === mount);
    return index < 0 ? mount : { ...mount, from, source: `/${index}` };
  });
}

/** A field is absent unless it is needed, because the step is its own cache key. */
export async function planRunFlags(
  instruction: Instruction,
  scope: MountScope,
): Promise<{ mounts?: Mount[]; network?: 'none' }> {
  allowFlags(instruction, 'mount', 'network', 'security');
  const network = unquoted(instruction.flags.get('network') ?? 'default');
  if (network !== 'default' && network !== 'none') {
    throw new AenvError('unsupported', `RUN --network=${network} is not supported; use default or none.`);
  }
  if (unquoted(instruction.flags.get('security') ?? 'sandbox') !== 'sandbox') {
    throw new AenvError('unsupported', 'RUN --security is not supported; remove it, since root has every right here.');
  }
  const written = flagValues(instruction, 'mount');
  if (written.length > MAX_MOUNTS) throw invalid(`a RUN has at most ${MAX_MOUNTS} mounts.`);
  const mounts: Mount[] = [];
  for (const text of written) mounts.push(await mountOf(text, scope));
  return {
    ...(mounts.length > 0 && { mounts: fromOneStage(mounts, scope) }),
    ...(network === 'none' && { network }),
  };
}
