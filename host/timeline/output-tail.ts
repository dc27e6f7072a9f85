import { MAX_OUTPUT_BYTES } from '../../domain/timeline/steps.ts';
import type { OutputChannel } from '../agent/processes.ts';

export type Streams = Record<'stdout' | 'stderr', string>;

/** The end of a command's output. A terminal's counts as its standard output. */
export class OutputTail {
  readonly #kept = { stdout: Buffer.alloc(0), stderr: Buffer.alloc(0) };

  add(data: Buffer, channel: OutputChannel): void {
    const name = channel === 'stderr' ? channel : 'stdout';
    this.#kept[name] = Buffer.concat([this.#kept[name], data.subarray(-MAX_OUTPUT_BYTES)]).subarray(-MAX_OUTPUT_BYTES);
  }

  addAll({ stdout, stderr }: Streams): void {
    this.add(Buffer.from(stdout), 'stdout');
    this.add(Buffer.from(stderr), 'stderr');
  }

  get text(): Streams {
    return { stdout: this.#kept.stdout.toString(), stderr: this.#kept.stderr.toString() };
  }
}
