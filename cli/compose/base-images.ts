// The images that Docker will ask for when it builds a Dockerfile.
import { AenvError } from '../../domain/errors.ts';
import { type Dockerfile, flagValues, type Instruction, placed } from '../dockerfile/parse.ts';
import { isOwnPlatform, PLATFORM_ARGS } from '../dockerfile/plan.ts';
import { declaredArgs } from '../dockerfile/stage.ts';
import { csvFields, expand, splitWords, unquoted, type Variables } from '../dockerfile/words.ts';

interface Section {
  from: Instruction;
  base: string;
  name?: string;
  /** The stages and images that it copies or mounts from. */
  sources: string[];
}

function sourcesOf(instruction: Instruction): string[] {
  if (instruction.keyword === 'COPY') return flagValues(instruction, 'from').map(unquoted);
  const fields = flagValues(instruction, 'mount').flatMap((mount) => csvFields(unquoted(mount)));
  return fields.flatMap((field) => /^from=(.+)/i.exec(field)?.[1] ?? []);
}

/** As they are written, for the stages that `target` needs. */
export function baseImagesOf({ instructions, escape, name }: Dockerfile, args: Variables, target?: string): string[] {
  const variables = new Map(PLATFORM_ARGS);
  const expanded = (word: string): string => expand(word, { variables, escape });
  const sections: Section[] = [];
  for (const instruction of instructions) {
    if (instruction.keyword === 'FROM') {
      const [base = '', , name] = splitWords(instruction.rest, escape);
      sections.push({ from: instruction, base, name: name?.toLowerCase(), sources: [] });
    } else if (sections.length > 0) {
      if (!instruction.isTrigger) sections.at(-1)?.sources.push(...sourcesOf(instruction));
    } else if (instruction.keyword === 'ARG') {
      for (const [key, fallback] of declaredArgs(instruction.rest, escape)) {
        const value = args.get(key) ?? (fallback && expanded(fallback));
        if (value !== undefined) variables.set(key, value);
      }
    }
  }

  const named = (text: string, among = sections): Section | undefined =>
    among.find((section) => section.name === text.toLowerCase());
  const last = target ? named(target) : sections.at(-1);
  if (!last) throw new AenvError('invalid', `${name} has no ${target ? `stage "${target}"` : 'FROM'}.`);
  const images = new Set<string>();
  const needed = new Set([last]);
  const need = (text: string, stage: Section | undefined): unknown => (stage ? needed.add(stage) : images.add(text));
  for (const section of needed) {
    const platform = expanded(section.from.flags.get('platform') ?? '');
    if (!isOwnPlatform(platform)) {
      throw placed(section.from.place, new AenvError('unsupported', `sandboxes are linux/amd64, not ${platform}.`));
    }
    const base = expanded(section.base);
    need(base, named(base, sections.slice(0, sections.indexOf(section))));
    for (const source of section.sources) need(source, /^\d+$/.test(source) ? sections[Number(source)] : named(source));
  }
  images.delete('scratch');
  return [...images];
}
