import { keys } from '../../store/keys.ts';

const UUID_LENGTH = 36;

/** The last part of a key, without its extension. */
export const idOf = (key: string): string => /([^/.]*)[^/]*$/.exec(key)?.[1] ?? '';

export const buildIdOfEntry = (key: string): string => key.slice(-UUID_LENGTH);

export const isBuiltEntry = (key: string): boolean => /^index\/(teams\/[^/]+\/)?built\//.test(key);

export const sandboxOfRecord = (key: string): string => key.split('/')[2] ?? '';

const itself = (key: string): string => key;

/** The folders that are swept, each with the key whose mark keeps one of its objects. Nothing else is ever touched. */
export const SWEPT_FOLDERS: Record<string, (key: string) => string> = {
  'archives/': itself,
  'build-plans/': itself,
  'builds/': (key) => keys.build(key.split('/')[2] ?? ''),
  'cache/': itself,
  'index/builds/': (key) => keys.build(buildIdOfEntry(key)),
  'index/built/': itself,
  'index/sandboxes/': itself,
  'index/snapshots/': itself,
  'index/teams/': itself,
  'layers/': itself,
  'probes/': itself,
  'records/': (key) => keys.records(sandboxOfRecord(key)),
  'remote-layers/': (key) => keys.layer(idOf(key)),
  'running-builds/': itself,
  'snapshots/': (key) => keys.manifest(idOf(key)),
  'templates/': itself,
  'uploads/': itself,
};
