// Which images the host has to give a stack, and what keeps Compose from asking a registry for them.
import { posix } from 'node:path';
import { readTextFile } from '../../config/text-file.ts';
import { MAX_LOADED_IMAGES } from '../../domain/builds/docker.ts';
import { AenvError } from '../../domain/errors.ts';
import { DOCKER_HUB, formatImageReference, parseImageReference } from '../../domain/images/reference.ts';
import { messageOf, unlessMissing } from '../../util/errors.ts';
import { parseDockerfile } from '../dockerfile/parse.ts';
import { baseImagesOf } from './base-images.ts';
import type { Build, Model } from './model.ts';
import { localPath, type Project } from './project.ts';

const IMAGE_CONTEXT = 'docker-image://';
const FRONTEND = /^(?:[ \t]*#[ \t]*\w+[ \t]*=.*\n)*?[ \t]*#[ \t]*syntax[ \t]*=[ \t]*(\S+)/i;

export interface WantedImage {
  /** The first service and key that name it. */
  place: string;
  image: string;
  /** What the guest's Docker calls it. */
  tag: string;
}

export interface StackImages {
  wanted: WantedImage[];
  /** A Compose file to put after the project's. */
  override: string;
}

const fullName = (image: string): string => formatImageReference(parseImageReference(image));

/** Docker finds by digest only what it has pulled itself, so such an image gets a tag. */
function tagOf(image: string): string {
  const { digest, ...reference } = parseImageReference(image);
  return formatImageReference(digest ? { ...reference, tag: digest.replace(':', '-') } : reference);
}

/** The short form, by which BuildKit looks for a context that stands in for an image. */
function contextName(image: string): string {
  const prefix = new RegExp(`^${DOCKER_HUB}/(library/)?`);
  return fullName(image)
    .replace(prefix, '')
    .replace(/:latest$/, '');
}

async function imagesOfBuild(build: Build, project: Project): Promise<{ bases: string[]; frontend?: string }> {
  const path = await localPath(project, posix.resolve(build.context, build.dockerfile));
  const text = build.dockerfile_inline ?? (path && (await unlessMissing(readTextFile(path))));
  if (text === undefined) throw new AenvError('not-found', `${path ?? build.dockerfile} does not exist.`);
  const file = parseDockerfile(text, build.dockerfile_inline ? 'dockerfile_inline' : build.dockerfile);
  const args = new Map(Object.entries(build.args).flatMap(([name, value]) => (value === null ? [] : [[name, value]])));
  return { bases: baseImagesOf(file, args, build.target), frontend: FRONTEND.exec(text)?.[1] };
}

/** Begins the message of any error with `place`. */
export async function at<T>(place: string, work: (place: string) => T | Promise<T>): Promise<T> {
  try {
    return await work(place);
  } catch (error) {
    throw new AenvError(error instanceof AenvError ? error.kind : 'failed', `${place}: ${messageOf(error)}`, {
      cause: error,
    });
  }
}

export async function planImages({ name: projectName, services }: Model, project: Project): Promise<StackImages> {
  const builders = new Map<string, string>();
  for (const [name, { image = `${projectName}-${name.toLowerCase()}`, build }] of Object.entries(services)) {
    for (const tag of build ? [image, ...build.tags] : []) {
      builders.set(await at(`Service ${name}: image`, () => fullName(tag)), name);
    }
  }
  const wanted = new Map<string, WantedImage>();
  /** Returns the tag. A service may build on the image whose name it then takes. */
  function want(place: string, image: string, service: string): string {
    const tag = tagOf(image);
    if ((builders.get(tag) ?? service) === service && !wanted.has(tag)) wanted.set(tag, { place, image, tag });
    return tag;
  }

  async function overrideBuild(place: string, service: string, build: Build): Promise<object> {
    const { bases, frontend } = await imagesOfBuild(build, project);
    const syntax = frontend && want(place, frontend, service);
    const given = new Map(Object.entries(build.additional_contexts));
    const contexts: Record<string, string> = {};
    for (const base of bases) {
      const name = given.has(base) ? base : contextName(base);
      const context = given.get(name) ?? IMAGE_CONTEXT + base;
      if (!context.startsWith(IMAGE_CONTEXT)) continue;
      const tag = want(place, context.slice(IMAGE_CONTEXT.length), service);
      if (context.includes('@')) contexts[name] = IMAGE_CONTEXT + tag;
    }
    return {
      pull: false,
      additional_contexts: contexts,
      ...(frontend?.includes('@') && { args: { BUILDKIT_SYNTAX: syntax } }),
    };
  }

  const overrides: Record<string, object> = {};
  for (const [name, { image = '', build }] of Object.entries(services)) {
    if (build) {
      const changes = await at(`Service ${name}: build`, (place) => overrideBuild(place, name, build));
      overrides[name] = { pull_policy: 'never', build: changes };
    } else {
      const tag = await at(`Service ${name}: image`, (place) => want(place, image, name));
      overrides[name] = { pull_policy: 'never', ...(image.includes('@') && { image: tag }) };
    }
  }
  if (wanted.size > MAX_LOADED_IMAGES)
    throw new AenvError('invalid', `A stack has at most ${MAX_LOADED_IMAGES} images.`);
  return { wanted: [...wanted.values()], override: `${JSON.stringify({ services: overrides }, null, 2)}\n` };
}
