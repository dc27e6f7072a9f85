// Lets the key survive a reload, while no storage holds it: a guest's page may share this origin. The key is split in
// two. The tab's storage has a random pad, and the page's own entry in the history, which no other page can read, has
// the key under that pad. Without the pad, all those entries are worthless, so to delete it is to sign out.
import { z } from 'zod';

const PAD = 'aenv.pad';
const Bytes = z.array(z.int().min(0).max(255));
const Entry = z.object({ padded: Bytes });

const xor = (bytes: Iterable<number>, pad: number[]): number[] => [...bytes].map((byte, at) => byte ^ (pad[at] ?? 0));

function padOf(length: number): number[] | undefined {
  try {
    return Bytes.length(length).parse(JSON.parse(sessionStorage.getItem(PAD) ?? ''));
  } catch {
    return undefined;
  }
}

/** Where the browser refuses storage, the key lasts until a reload. */
function setPad(pad: number[] | undefined): void {
  try {
    if (pad) sessionStorage.setItem(PAD, JSON.stringify(pad));
    else sessionStorage.removeItem(PAD);
  } catch {
    return;
  }
}

export const forgetKey = (): void => setPad(undefined);

/** Call it after each navigation, since that makes a new entry. */
export function keepKey(key: string): void {
  const bytes = new TextEncoder().encode(key);
  const pad = padOf(bytes.length) ?? [...crypto.getRandomValues(new Uint8Array(bytes.length))];
  setPad(pad);
  history.replaceState({ ...(history.state as object), padded: xor(bytes, pad) }, '');
}

export function keptKey(): string | undefined {
  const padded = Entry.safeParse(history.state).data?.padded;
  const pad = padded && padOf(padded.length);
  return pad && new TextDecoder().decode(Uint8Array.from(xor(padded, pad)));
}
