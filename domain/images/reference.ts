import { AenvError } from '../errors.ts';
import { Digest } from './image.ts';

export const DOCKER_HUB = 'docker.io';

const MAX_REFERENCE_LENGTH = 1024;
const MAX_REPOSITORY_LENGTH = 255;
const HOST_LABEL = '[a-zA-Z0-9](?:[a-zA-Z0-9-]*[a-zA-Z0-9])?';
const REGISTRY = new RegExp(`^(?:${HOST_LABEL}(?:\\.${HOST_LABEL})*|\\[[a-fA-F0-9:]+\\])(?::(\\d+))?$`);
const REPOSITORY_PART = /^[a-z0-9]+(?:(?:[._]|__|-+)[a-z0-9]+)*$/;
const TAG = /^\w[\w.-]{0,127}$/;

/** It has a tag, a digest or both, and then the digest decides. */
export interface ImageReference {
  /** A host, and perhaps a port. */
  registry: string;
  repository: string;
  tag?: string;
  digest?: Digest;
}

/** Text from an image or a registry, made safe and short enough for a message. */
export function quoted(text: string): string {
  const shown = text.length > 200 ? `${text.slice(0, 200)}…` : text;
  return `"${shown.replace(/\p{C}+/gu, ' ').trim()}"`;
}

function splitAt(text: string, at: number): [string, string | undefined] {
  return at < 0 ? [text, undefined] : [text.slice(0, at), text.slice(at + 1)];
}

const namesHost = (part: string): boolean => /[.:A-Z]/.test(part) || part === 'localhost';

function splitRegistry(name: string): [registry: string, repository: string] {
  const [first, rest] = splitAt(name, name.indexOf('/'));
  // A name of one label is a host only for its capitals, so it keeps them.
  const host = namesHost(first.toLowerCase()) ? first.toLowerCase() : first.toUpperCase();
  const [registry, repository] = rest !== undefined && namesHost(first) ? [host, rest] : [DOCKER_HUB, name];
  if (registry !== DOCKER_HUB && registry !== 'index.docker.io') return [registry, repository];
  return [DOCKER_HUB, repository.includes('/') ? repository : `library/${repository}`];
}

/** Reads a name by Docker's rules: `ubuntu` is `docker.io/library/ubuntu:latest`. */
export function parseImageReference(text: string): ImageReference {
  const refuse = (remedy: string): never => {
    // Whatever stands before an `@` that begins no digest may be a password.
    const shown = text.replace(/^.*@(?![a-z0-9]+:[0-9a-f]*$)/is, '…@');
    throw new AenvError('invalid', `${quoted(shown)} is not an image name: ${remedy}.`);
  };
  if (text.length > MAX_REFERENCE_LENGTH) refuse('it is too long');
  if (text.includes('://')) refuse('leave out the scheme');
  if (/^(sha256:)?[0-9a-f]{64}$/.test(text)) refuse('give a repository, not an image id');

  const [tagged, digest] = splitAt(text, text.indexOf('@'));
  const colon = tagged.lastIndexOf(':');
  const [name, tag] = splitAt(tagged, colon > tagged.lastIndexOf('/') ? colon : -1);
  const [registry, repository] = splitRegistry(name);

  if (digest !== undefined && !Digest.safeParse(digest).success) {
    refuse('a digest is "sha256:" and 64 hexadecimal digits');
  }
  if (tag !== undefined && !TAG.test(tag)) refuse('a tag is up to 128 letters, digits and "_.-"');
  const host = REGISTRY.exec(registry);
  if (!host || Number(host[1] ?? 0) > 65_535) refuse('the registry must be a host, with or without a port');
  if (repository.length > MAX_REPOSITORY_LENGTH) refuse(`a repository has at most ${MAX_REPOSITORY_LENGTH} characters`);
  if (/[A-Z]/.test(repository)) refuse('write the repository in lower case');
  if (!repository.split('/').every((part) => REPOSITORY_PART.test(part))) {
    refuse('write it as [registry/]repository[:tag][@digest]');
  }
  if (digest === undefined) return { registry, repository, tag: tag ?? 'latest' };
  return { registry, repository, ...(tag === undefined ? {} : { tag }), digest };
}

/** The full form, which is the same for all spellings of one reference. */
export const formatImageReference = ({ registry, repository, tag, digest }: ImageReference): string =>
  `${registry}/${repository}${tag === undefined ? '' : `:${tag}`}${digest === undefined ? '' : `@${digest}`}`;

export const withoutDigest = (image: string): string => image.replace(/@.*/, '');
