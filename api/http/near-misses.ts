// E2B's routes ignore a field that they do not know, unless it looks like an option that its sender relies on.
import { AenvError } from '../../domain/errors.ts';

/** The options that close a sandbox, keep its state or give it data, each with its other names in the SDKs and in our answers. */
const SAFETY_OPTIONS: Record<string, string[]> = {
  allow_internet_access: ['internetAccess', 'allowInternet', 'internet', 'blockInternet', 'disableInternet'],
  network: ['networking', 'networkConfig', 'networkPolicy', 'blockNetwork', 'disableNetwork', 'egress', 'ingress'],
  'network.allowOut': ['allowOutbound'],
  'network.denyOut': ['denyOutbound'],
  'network.dnsServers': [],
  'network.egressProxy': [],
  'network.allowPublicTraffic': ['publicTraffic', 'allowPublic', 'allowPublicAccess'],
  'network.maskRequestHost': [],
  secure: ['insecure', 'unsecured'],
  autoPause: ['lifecycle', 'onTimeout'],
  autoPauseMemory: [],
  autoResume: [],
  attachedDrives: ['drives'],
};

/** These are common words, so their other names count only beside a route's own field. */
const OTHER_NAMES: Partial<Record<string, string[]>> = {
  timeout: ['timeoutMs', 'timeoutSeconds', 'ttl'],
  memory: ['keepMemory', 'mode', 'pauseMode'],
  network: ['rules', 'httpsPorts'],
};

/** A name without its case and punctuation. */
export const lettersOf = (name: string): string => name.toLowerCase().replace(/[^a-z0-9]/g, '');

/** Whether that many added, dropped, changed or swapped letters turn one word into the other. */
function isWithin(typos: number, a: string, b: string): boolean {
  if (a === b || typos === 0 || Math.abs(a.length - b.length) > typos) return a === b;
  let same = 0;
  while (a[same] === b[same]) same++;
  const rests = a[same] === b[same + 1] && a[same + 1] === b[same] ? [[2, 2]] : [];
  rests.push([1, 0], [0, 1], [1, 1]);
  return rests.some(([x = 0, y = 0]) => isWithin(typos - 1, a.slice(same + x), b.slice(same + y)));
}

interface Spelling {
  option: string;
  isMeantBy: (letters: string) => boolean;
}

function spellingOf(option: string, otherNames: string[], { typos }: { typos: boolean }): Spelling {
  const name = option.replace('network.', '');
  const [own, others] = [lettersOf(name), new Set(otherNames.map(lettersOf))];
  const tolerated = typos ? (name.length > 12 ? 2 : 1) : 0;
  return { option, isMeantBy: (letters) => others.has(letters) || isWithin(tolerated, letters, own) };
}

const SAFETY_SPELLINGS = Object.entries(SAFETY_OPTIONS).map(([option, others]) =>
  spellingOf(option, others, { typos: true }),
);

const spellingsBeside = (fields: string[]): Spelling[] => [
  ...fields.map((field) => spellingOf(field, OTHER_NAMES[field] ?? [], { typos: field in OTHER_NAMES })),
  ...SAFETY_SPELLINGS,
];

const isObject = (value: unknown): value is Record<string, unknown> => typeof value === 'object' && value !== null;

/** Looks at what parsing has dropped from `given`, at any depth. `fields` are the names that its top level may have. */
export function refuseNearMisses(given: unknown, parsed: unknown, fields: string[], path = ''): void {
  if (!isObject(given)) return;
  // A body may have 100,000 names, so what they are compared with is worked out once.
  let spellings: Spelling[] | undefined;
  for (const [name, value] of Object.entries(given)) {
    const isKept = isObject(parsed) && Object.hasOwn(parsed, name);
    const place = path + name.slice(0, 64);
    // Python sends null for what is unset.
    if (!isKept && value !== null && !Array.isArray(given)) {
      const letters = lettersOf(name);
      const meant = (spellings ??= spellingsBeside(fields)).find(({ isMeantBy }) => isMeantBy(letters))?.option;
      if (meant !== undefined) {
        const advice = fields.includes(meant) ? `write ${meant}` : `it looks like ${meant}, an option of a create`;
        throw new AenvError('invalid', `${place}: is not known here and would have no effect; ${advice}`);
      }
    }
    refuseNearMisses(value, isKept ? parsed[name] : undefined, [], `${place}.`);
  }
}
