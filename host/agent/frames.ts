import { protocolError } from './errors.ts';

/** The framing of the agent's protocol (docs/agent.md). Snapshots carry their agent, so none of it may change. */
export const Kind = { open: 1, data: 2, end: 3, message: 4, done: 5, fail: 6, acknowledge: 7, cancel: 8 } as const;
export type Kind = (typeof Kind)[keyof typeof Kind];

export const MAX_PAYLOAD_BYTES = 4 << 20;
export const MAX_DATA_BYTES = 64 << 10;
/** A side may send on a call while the cost of its unacknowledged frames is below this. */
export const WINDOW = 256 << 10;

const NAME = 'aenv';
const VERSION = 1;
const HEADER_BYTES = 10;
export const GREETING = Buffer.from([...Buffer.from(NAME), 0, 0, 0, VERSION]);

/** What an agent may send, and how large each may be. */
const LIMITS = new Map<number, number>([
  [Kind.data, MAX_DATA_BYTES],
  [Kind.end, 0],
  [Kind.message, MAX_PAYLOAD_BYTES],
  [Kind.done, MAX_PAYLOAD_BYTES],
  [Kind.fail, 64 << 10],
  [Kind.acknowledge, 4],
]);

export interface Frame {
  kind: number;
  channel: number;
  call: number;
  payload: Buffer;
}

/** What a frame takes from the window. The surcharge bounds the number of tiny frames. */
export const costOf = (payload: Uint8Array): number => payload.length + 64;

export function encodeHeader(kind: Kind, call: number, length: number): Buffer {
  const header = Buffer.alloc(HEADER_BYTES);
  header.writeUInt8(kind, 0);
  header.writeUInt32BE(call, 2);
  header.writeUInt32BE(length, 6);
  return header;
}

/** Cuts a stream into pieces of known length, in time and memory that grow in line with it. */
export class ByteQueue {
  #current: Buffer = Buffer.alloc(0);
  #partial: Buffer | undefined;
  #filled = 0;

  /** Only after `take` has come up short. */
  push(chunk: Buffer): void {
    this.#current = chunk;
  }

  /** The next `length` bytes, or undefined until they have all been pushed. Ask for the same length again. */
  take(length: number): Buffer | undefined {
    const piece = (this.#partial ??= Buffer.allocUnsafe(length));
    const copied = this.#current.copy(piece, this.#filled);
    this.#current = this.#current.subarray(copied);
    this.#filled += copied;
    if (this.#filled < length) return undefined;
    this.#partial = undefined;
    this.#filled = 0;
    return piece;
  }
}

/** Reads what an agent sends. Root in a guest can replace its agent, so every length is checked before it is used. */
export class FrameParser {
  readonly #bytes = new ByteQueue();
  #greeted = false;
  #header: Buffer | undefined;

  *parse(chunk: Buffer): Generator<Frame> {
    this.#bytes.push(chunk);
    if (!this.#greeted && !this.#readGreeting()) return;
    while ((this.#header ??= this.#bytes.take(HEADER_BYTES))) {
      const [kind, length] = [this.#header.readUInt8(0), this.#header.readUInt32BE(6)];
      if (length > (LIMITS.get(kind) ?? -1)) throw protocolError(`a frame of kind ${kind} and ${length} bytes`);
      const payload = this.#bytes.take(length);
      if (!payload) return;
      const frame = { kind, channel: this.#header.readUInt8(1), call: this.#header.readUInt32BE(2), payload };
      this.#header = undefined;
      yield frame;
    }
  }

  #readGreeting(): boolean {
    const greeting = this.#bytes.take(GREETING.length);
    if (!greeting) return false;
    if (greeting.toString('latin1', 0, NAME.length) !== NAME) throw protocolError('no greeting');
    const version = greeting.readUInt32BE(NAME.length);
    if (version > VERSION) throw protocolError(`version ${version} of its protocol, which needs a newer aenv`);
    return (this.#greeted = true);
  }
}
