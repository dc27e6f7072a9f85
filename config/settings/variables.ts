import { closest, distance } from 'fastest-levenshtein';
import { AenvError } from '../../domain/errors.ts';
import { type Given, SETTINGS } from './catalog.ts';

const NAMES = ['AENV_CONFIG', ...SETTINGS.map(({ variable }) => variable)];

/** Those of the client commands, of a guest's login shell and of the project's tests. */
const NOT_FOR_SERVERS = /^AENV_(URL|TEAM|PATH|TALLY|(TEST|LAB|BENCH)_\w+)$/;

const TYPO_DISTANCE = 2;

/** Kubernetes sets these for each service called `aenv` or `aenv-…`, and so even AENV_PORT=tcp://10.0.0.1:8000. */
const isServiceLink = (name: string, value: string): boolean =>
  /_SERVICE_(HOST|PORT)(_|$)|_PORT_\d+_(TCP|UDP|SCTP)(_|$)/.test(name) ||
  (name.endsWith('_PORT') && /^(tcp|udp|sctp):\/\//.test(value));

/** The environment is shared with other programs, so only an unknown name that looks like a slip is an error. */
export function fromVariables(environment: NodeJS.ProcessEnv, warn: (message: string) => void): Given[] {
  return Object.entries(environment).flatMap(([name, text]): Given[] => {
    if (!name.startsWith('AENV_') || !text || isServiceLink(name, text)) return [];
    const setting = SETTINGS.find(({ variable }) => variable === name);
    if (setting) return [{ setting, source: 'variable', name, text }];
    if (NAMES.includes(name) || NOT_FOR_SERVERS.test(name)) return [];
    const nearest = closest(name.toUpperCase(), NAMES);
    if (distance(name.toUpperCase(), nearest) <= TYPO_DISTANCE) {
      throw new AenvError('invalid', `${name} is not a setting; did you mean ${nearest}?`);
    }
    warn(`${name} is not a setting, and is ignored; the nearest is ${nearest}.`);
    return [];
  });
}
