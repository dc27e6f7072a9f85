// COPY and ADD.
import { type DockerStep, MAX_EXCLUDES } from '../../domain/builds/docker.ts';
import { PathFilter, splitAtPivot, WILDCARD } from '../../domain/builds/patterns.ts';
import { AenvError } from '../../domain/errors.ts';
import type { TarItem } from '../client/tar.ts';
import type { Uploads } from '../client/uploads.ts';
import { archiveIn, fetchSource, isRemote } from './add.ts';
import type { BuildContext, Match } from './context.ts';
import { allowFlags, flagValues, type Heredoc, type Instruction, invalid, jsonForm, wordsOf } from './parse.ts';
import { expand, unquoted, type Variables } from './words.ts';

export type Copy = Omit<Extract<DockerStep, { type: 'COPY' }>, 'label'>;

export interface CopyScope {
  context: BuildContext;
  uploads: Uploads;
  variables: Variables;
  escape: string;
  /** The index of the stage that `--from` names. */
  stageOf: (name: string) => Promise<number>;
}

type Source = Pick<Match, 'name' | 'content'> & { file?: TarItem };

const fromMatch = ({ name, path, stats, content }: Match): Source => ({
  name,
  content,
  file: stats.isDirectory() ? undefined : { name, path, stats },
});

function fromHeredoc({ name, content, isQuoted }: Heredoc, variables: Variables): Source {
  const text = isQuoted ? content : expand(content, { variables, escape: '\\', plainQuotes: true });
  return { name, content: [], file: { name, text } };
}

/** Lays the upload out as it will lie in the destination, so that only the result counts for the cache. */
async function upload(sources: Source[], dest: string, uploads: Uploads): Promise<Pick<Copy, 'from' | 'sources'>> {
  const items = sources.flatMap(({ file, content }) => file ?? content);
  const onlyFile = sources.length === 1 && !dest.endsWith('/') ? sources[0]?.file : undefined;
  return { from: { filesHash: await uploads.addItems(items) }, sources: [onlyFile?.name ?? '.'] };
}

function modeOf(text: string | undefined): number | undefined {
  if (text === undefined) return undefined;
  if (!/^0?[0-7]{1,4}$/.test(text)) throw new AenvError('unsupported', '--chmod must be octal, such as 755.');
  return parseInt(text, 8);
}

/** What `--parents` and `--exclude` ask for. A field is absent unless it is needed, since the step is its cache key. */
function choiceOf(instruction: Instruction, literal: (word: string) => string): Pick<Copy, 'parents' | 'exclude'> {
  const parents = unquoted(instruction.flags.get('parents') ?? 'false');
  if (!/^(|true|false)$/i.test(parents)) throw invalid('--parents must be true or false, or stand alone.');
  const written = flagValues(instruction, 'exclude');
  if (written.includes('')) throw invalid('--exclude needs a value; write --exclude=pattern.');
  if (written.length > MAX_EXCLUDES) throw invalid(`--exclude may be given at most ${MAX_EXCLUDES} times.`);
  return {
    ...(parents.toLowerCase() !== 'false' && { parents: true }),
    ...(written.length > 0 && { exclude: written.map(literal) }),
  };
}

async function findIn(
  context: BuildContext,
  source: string,
  { parents, exclude }: Pick<Copy, 'parents' | 'exclude'>,
): Promise<Match[]> {
  if (!parents) {
    const filter = new PathFilter({ exclude });
    return (await context.find(source, filter)).filter(({ name, stats }) => stats.isDirectory() || filter.keeps(name));
  }
  const { base, include } = splitAtPivot(source);
  const found = await context.find(base, new PathFilter({ include, exclude }));
  // Nothing may be left of a plain path, but it must exist.
  if (!WILDCARD.test(source) && !found[0]?.content.length) await context.get(source);
  return found.filter(({ content }) => content.length > 0);
}

/** Several steps only where an ADD unpacks archives. */
export async function planCopy(instruction: Instruction, scope: CopyScope): Promise<Copy[]> {
  const { keyword, flags, rest, heredocs } = instruction;
  const { context, uploads, variables, escape } = scope;
  // --link only changes how Docker caches the step.
  allowFlags(
    instruction,
    'chown',
    'chmod',
    'link',
    'exclude',
    ...(keyword === 'ADD' ? ['checksum'] : ['from', 'parents']),
  );
  const literal = (word: string): string => expand(word, { variables, escape });
  const flag = (name: string): string | undefined => {
    if (flags.get(name) === '') throw invalid(`--${name} needs a value; write --${name}=value.`);
    return literal(flags.get(name) ?? '') || undefined;
  };
  const words = jsonForm(rest) ?? wordsOf(rest, escape);
  const last = words.pop() ?? '';
  if (words.length === 0 || heredocs.some(({ marker }) => marker === last)) {
    throw invalid(`${keyword} needs a source and then a destination.`);
  }
  const dest = literal(last).replace(/^(|\.\.?|.*\/\.\.?)$/, (path) => `${path || '.'}/`);
  const common = { type: 'COPY', dest, owner: flag('chown'), mode: modeOf(flag('chmod')) } as const;

  const choice = choiceOf(instruction, literal);
  const [from, checksum] = [flag('from'), flag('checksum')];
  if (flags.has('from')) {
    if (!from) throw invalid('--from is empty; name a stage or an image.');
    if (heredocs.length > 0) throw invalid('a here-document cannot come --from a stage; give it a COPY of its own.');
    return [{ ...common, ...choice, from: { stage: await scope.stageOf(from) }, sources: words.map(literal) }];
  }

  const steps: Copy[] = [];
  const waiting: Source[] = [];
  const flush = async (): Promise<void> => {
    if (waiting.length > 0) steps.push({ ...common, ...(await upload(waiting.splice(0), dest, uploads)) });
  };
  const unread = [...heredocs];
  for (const word of words) {
    const heredoc = unread[0]?.marker === word ? unread.shift() : undefined;
    const source = heredoc ? '' : literal(word);
    if (checksum && !isRemote(source)) throw invalid('--checksum is only for URLs; remove it.');
    if (heredoc) {
      waiting.push(fromHeredoc(heredoc, variables));
    } else if (isRemote(source)) {
      if (keyword === 'COPY') throw invalid('COPY cannot fetch a URL; use ADD.');
      waiting.push(fromMatch(await fetchSource(source, uploads.newPath(), checksum)));
    } else {
      for (const match of await findIn(context, source, choice)) {
        const archive = keyword === 'ADD' ? await archiveIn(match) : undefined;
        if (!archive) {
          waiting.push(fromMatch(match));
          continue;
        }
        await flush();
        steps.push({ ...common, from: { filesHash: await uploads.addStream(archive) }, sources: ['.'] });
      }
    }
  }
  await flush();
  return steps;
}
