// A shell in a sandbox, by E2B's in-sandbox protocol. These calls go to the guest's host, and never carry the API key.
import { z } from 'zod';
import { ENVD_PORT } from '../../domain/guest.ts';
import { ApiError, send } from './client.ts';
import type { Connection } from './schemas.ts';

const HEADER_BYTES = 5;
/** The server takes `sh` where an image has no bash. */
const PROCESS = { cmd: '/bin/bash', args: ['-i'], envs: { TERM: 'xterm-256color' } };

const Message = z.object({
  event: z
    .object({
      start: z.object({ pid: z.int() }).optional(),
      data: z.object({ pty: z.string().optional() }).optional(),
      end: z.object({ status: z.string().optional() }).optional(),
    })
    .optional(),
  error: z.object({ message: z.string() }).optional(),
});

interface ScreenSize {
  cols: number;
  rows: number;
}

const bytesOf = (binary: string): Uint8Array => Uint8Array.from(binary, (character) => character.charCodeAt(0));
const lost = (): ApiError => new ApiError(0, 'The connection is lost. The sandbox may have paused, moved or ended.');

function envelope(message: object): Blob {
  const json = new TextEncoder().encode(JSON.stringify(message));
  const header = new DataView(new ArrayBuffer(HEADER_BYTES));
  header.setUint32(1, json.length);
  return new Blob([header, json]);
}

async function* messagesOf({ body }: Response): AsyncGenerator<z.infer<typeof Message>> {
  const reader = body?.getReader();
  for (let bytes = new Uint8Array(); ;) {
    const chunk = await reader?.read().catch(() => undefined);
    if (!chunk?.value) return;
    const joined = new Uint8Array(bytes.length + chunk.value.length);
    joined.set(bytes);
    joined.set(chunk.value, bytes.length);
    for (bytes = joined; bytes.length >= HEADER_BYTES;) {
      const end = HEADER_BYTES + new DataView(bytes.buffer, bytes.byteOffset).getUint32(1);
      if (bytes.length < end) break;
      yield Message.parse(JSON.parse(new TextDecoder().decode(bytes.subarray(HEADER_BYTES, end))));
      bytes = bytes.subarray(end);
    }
  }
}

export class Shell {
  readonly #headers: Record<string, string>;
  #isClosed = false;
  /** Present while the shell runs. */
  #process: { pid: number } | undefined;
  /** What has been typed and not sent, a character for each byte. */
  #typed = '';
  #calls: Promise<unknown>;
  readonly #started = Promise.withResolvers<void>();

  constructor({ sandboxID, envdAccessToken }: Connection) {
    this.#calls = this.#started.promise;
    this.#headers = {
      'e2b-sandbox-id': sandboxID,
      'e2b-sandbox-port': String(ENVD_PORT),
      'keepalive-ping-interval': '50',
      ...(envdAccessToken && { 'x-access-token': envdAccessToken }),
    };
  }

  /** Resolves with how the shell ended. It waits for `show`, so that a flood of output slows the guest and not the page. */
  async run(size: ScreenSize, show: (bytes: Uint8Array) => Promise<void>): Promise<string> {
    const response = await send('/process.Process/Start', {
      method: 'POST',
      headers: { ...this.#headers, 'content-type': 'application/connect+json' },
      body: envelope({ process: PROCESS, pty: { size } }),
    });
    try {
      for await (const { event, error } of messagesOf(response)) {
        if (error) throw new ApiError(0, error.message);
        if (event?.start) this.#began(event.start);
        if (event?.data?.pty && !this.#isClosed) await show(bytesOf(atob(event.data.pty)));
        if (event?.end) return event.end.status ?? 'ended';
      }
      throw lost();
    } finally {
      this.#process = undefined;
    }
  }

  /** Keys that come while a call is under way go together in the next. */
  type(binary: string): void {
    const isQueued = this.#typed !== '';
    this.#typed += binary;
    if (isQueued) return;
    this.#inTurn('SendInput', () => {
      const pty = btoa(this.#typed);
      this.#typed = '';
      return { input: { pty } };
    });
  }

  resize(size: ScreenSize): void {
    this.#inTurn('Update', () => ({ pty: { size } }));
  }

  /** A shell that ran on would keep its sandbox from going idle. An interactive one ignores SIGTERM. */
  close(): void {
    this.#isClosed = true;
    void this.#tell('SendSignal', { signal: 'SIGNAL_SIGKILL' }, true);
  }

  #began(process: { pid: number }): void {
    this.#process = process;
    this.#started.resolve();
    if (this.#isClosed) this.close();
  }

  #inTurn(method: string, request: () => object): void {
    this.#calls = this.#calls.then(() => this.#tell(method, request()));
  }

  /** A failure means that the shell has gone, which its stream reports. After that nothing is sent, lest it wake the sandbox. */
  async #tell(method: string, request: object, keepalive = false): Promise<void> {
    if (!this.#process) return;
    const headers = { ...this.#headers, 'content-type': 'application/json' };
    const body = JSON.stringify({ process: this.#process, ...request });
    await send(`/process.Process/${method}`, { method: 'POST', headers, body, keepalive }).catch(() => undefined);
  }
}
