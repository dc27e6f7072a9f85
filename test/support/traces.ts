// Finds where a text has been left.
import { randomBytes } from 'node:crypto';
import { closeSync, openSync, readFileSync, readSync } from 'node:fs';
import { execa } from 'execa';

/** Random, so that a compressed layer still has its middle letter for letter. */
export const marker = () => randomBytes(18).toString('base64url').replace(/\W/g, 'x');

/** LZ4 takes a text's first or last letter into a match of the zeros beside it, about once in thirty. */
const middleOf = (text) => (text.length < 24 ? text : text.slice(3, -3));

/** The files below a folder that hold any of the texts. It stays out of the block daemon's exports. */
export async function filesWith(folder, ...texts) {
  const grep = ['grep', '-lF', ...texts.flatMap((text) => ['-e', middleOf(text)]), '{}', '+'];
  const found = await execa('find', [folder, '-xdev', '-type', 'f', '-exec', ...grep], {
    env: { LC_ALL: 'C' },
    reject: false,
  });
  return found.stdout.split('\n').filter(Boolean);
}

/** All the text in a workflow's history, its payloads included. */
export function textOf(events) {
  if (events instanceof Uint8Array) return Buffer.from(events).toString();
  return events && typeof events === 'object' ? Object.values(events).map(textOf).join(' ') : String(events);
}

const CHUNK_BYTES = 8 << 20;
const OVERLAP_BYTES = 4096;

/** Those of the texts that are in a VMM's mappings of at least `minBytes`, of which its guest's memory is one. */
export function textsInMemory(pid, texts, minBytes) {
  const found = new Set();
  const chunk = Buffer.alloc(CHUNK_BYTES + OVERLAP_BYTES);
  const memory = openSync(`/proc/${pid}/mem`, 'r');
  for (const [, from, to] of readFileSync(`/proc/${pid}/maps`, 'utf8').matchAll(/^(\w+)-(\w+) rw/gm)) {
    const [start, end] = [parseInt(from, 16), parseInt(to, 16)];
    for (let at = start; at < end && end - start >= minBytes; at += CHUNK_BYTES) {
      const bytes = chunk.subarray(0, readSync(memory, chunk, 0, Math.min(chunk.length, end - at), at));
      for (const text of texts) if (bytes.includes(text)) found.add(text);
    }
  }
  closeSync(memory);
  return [...found];
}
