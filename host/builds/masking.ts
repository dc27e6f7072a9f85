// Keeps a build's secrets out of its log and its errors.
import { AenvError } from '../../domain/errors.ts';
import type { StepLog } from './log.ts';

const MASK = '****';
/** A shorter line of a secret that has several, such as a bracket, would hide much and protect nothing. */
const MIN_LINE_LENGTH = 4;
const MAX_HELD_BYTES = 64 * 1024;

/** A log is cut into lines, so each line of a secret is looked for. All text here has one character for each byte. */
function linesOf(secret: Buffer): string[] {
  const lines = secret
    .toString('latin1')
    .split(/[\r\n]/)
    .map((line) => line.replace(/^[ \t]+|[ \t]+$/g, ''))
    .filter(Boolean);
  return lines.filter((line) => lines.length === 1 || line.length >= MIN_LINE_LENGTH);
}

export class Masker {
  /** The longest first, since one may hold another. */
  readonly #lines: string[];

  constructor(secrets: Iterable<Buffer>) {
    this.#lines = [...new Set([...secrets].flatMap(linesOf))].sort((a, b) => b.length - a.length);
  }

  /** Runs work that writes to `log`, and masks both that and the error it may throw. */
  async during<T>(log: StepLog, work: (log: StepLog) => Promise<T>): Promise<T> {
    if (this.#lines.length === 0) return work(log);
    try {
      return await work({
        write: (message, level) => log.write(this.#text(message), level),
        output: () => this.#output(log.output()),
      });
    } catch (error) {
      if (!(error instanceof Error) || this.#text(error.message) === error.message) throw error;
      // Without the cause and the stack, which repeat the message.
      throw new AenvError(error instanceof AenvError ? error.kind : 'failed', this.#text(error.message));
    }
  }

  #mask(bytes: string): string {
    return this.#lines.reduce((masked, line) => masked.replaceAll(line, MASK), bytes);
  }

  #text(text: string): string {
    const bytes = Buffer.from(text).toString('latin1');
    const masked = this.#mask(bytes);
    return masked === bytes ? text : Buffer.from(masked, 'latin1').toString();
  }

  /** Holds back a line until it is whole, or of a very long line as much as could begin a secret. */
  #output(output: ReturnType<StepLog['output']>): ReturnType<StepLog['output']> {
    const held = new Map<string, string>();
    const longest = this.#lines[0]?.length ?? 0;
    const pass = (masked: string, channel: string): void => output.write(Buffer.from(masked, 'latin1'), channel);
    return {
      write: (data, channel) => {
        const bytes = (held.get(channel) ?? '') + data.toString('latin1');
        const end = Math.max(bytes.lastIndexOf('\n'), bytes.lastIndexOf('\r')) + 1;
        pass(this.#mask(bytes.slice(0, end)), channel);
        let rest = bytes.slice(end);
        if (rest.length > MAX_HELD_BYTES + longest) {
          const masked = this.#mask(rest);
          pass(masked.slice(0, -longest), channel);
          rest = masked.slice(-longest);
        }
        held.set(channel, rest);
      },
      end: () => {
        for (const [channel, rest] of held) pass(this.#mask(rest), channel);
        held.clear();
        output.end();
      },
    };
  }
}
