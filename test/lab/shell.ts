import type { Socket } from 'node:net';
import { createInterface } from 'node:readline';
import { Mutex } from 'async-mutex';

export const quoted = (word: string): string => `'${word.replaceAll("'", "'\\''")}'`;

/** Root's shell in the lab: the other end of shell.sh. */
export class LabShell {
  readonly #socket: Socket;
  readonly #lines: AsyncIterator<string>;
  readonly #turns = new Mutex();

  private constructor(socket: Socket) {
    this.#socket = socket.on('error', () => undefined);
    this.#lines = createInterface({ input: socket })[Symbol.asyncIterator]();
  }

  /** Resolves once the lab has booted. */
  static async on(socket: Socket): Promise<LabShell> {
    const shell = new LabShell(socket);
    await shell.#answer('Booting');
    return shell;
  }

  /** The script's trimmed output. Rejects if it fails. */
  run(script: string): Promise<string> {
    return this.#turns.runExclusive(() => {
      this.#socket.write(`(set -e; eval ${quoted(script)}) </dev/null; printf '\\n@@ %s\\n' $?\n`);
      return this.#answer(script);
    });
  }

  async #answer(script: string): Promise<string> {
    let output = '';
    for (let line = await this.#lines.next(); !line.done; line = await this.#lines.next()) {
      const status = /@@ (\d+)$/.exec(line.value)?.[1];
      if (status === '0') return output.trim();
      if (status) throw new Error(`${script}\nended with ${status}: ${output}`);
      output += `${line.value}\n`;
    }
    throw new Error(`The lab has ended, during: ${script}`);
  }
}
