// @ts-check
// Writes that block, so that output arrives while code spins, and that keep no state for an interrupt to break.
import { Buffer } from 'node:buffer';
import { writeSync } from 'node:fs';
import process from 'node:process';
import { Writable } from 'node:stream';

const NEVER_SET = new Int32Array(new SharedArrayBuffer(4));
let replies = -1;

/**
 * @param {number} fd
 * @param {Uint8Array} data
 */
function writeAll(fd, data) {
  for (let done = 0; done < data.length;) {
    try {
      done += writeSync(fd, data, done);
    } catch (error) {
      // A child that shares the pipe can make it non-blocking.
      if (/** @type {NodeJS.ErrnoException} */ (error).code !== 'EAGAIN') throw error;
      Atomics.wait(NEVER_SET, 0, 0, 5);
    }
  }
}

class BlockingStream extends Writable {
  /** @param {number} fd */
  constructor(fd) {
    super();
    this.fd = fd;
  }

  /**
   * @override
   * @param {string | Uint8Array} chunk
   * @param {unknown[]} rest An encoding, a callback or both.
   */
  write(chunk, ...rest) {
    const encoding = /** @type {BufferEncoding | undefined} */ (rest.find((item) => typeof item === 'string'));
    writeAll(this.fd, typeof chunk === 'string' ? Buffer.from(chunk, encoding) : chunk);
    const callback = rest.find((item) => typeof item === 'function');
    if (callback) process.nextTick(callback);
    return true;
  }
}

/** @param {number} fd Where `send` writes. */
export function useBlockingStreams(fd) {
  replies = fd;
  Object.defineProperty(process, 'stdout', { value: new BlockingStream(1) });
  Object.defineProperty(process, 'stderr', { value: new BlockingStream(2) });
}

/**
 * Sends one of Jupyter's messages. The first line break ends a message that an interrupt has cut short.
 * @param {string} id The run's.
 * @param {string} type
 * @param {object} content
 */
export function send(id, type, content) {
  writeAll(replies, Buffer.from(`\n${JSON.stringify({ id, msg_type: type, content })}\n`));
}
