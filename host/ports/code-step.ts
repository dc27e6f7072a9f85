// A run of code in the interpreter is a step, which the host reads off the request and the answer as they pass.
import type { IncomingMessage } from 'node:http';
import { Transform } from 'node:stream';
import { z } from 'zod';
import { errorLine } from '../../domain/guest.ts';
import type { StepOutcome } from '../../domain/timeline/steps.ts';
import { messageOf } from '../../util/errors.ts';
import { beforeAnswer, beginStep, type Recorded } from '../envd/steps.ts';
import { parseJson } from '../images/oci.ts';
import { OutputTail } from '../timeline/output-tail.ts';

/** A longer request or line passes unread. */
const MAX_PARSED_BYTES = 2 ** 20;
const LINE_END = 0x0a;

const Request = z.object({ code: z.string() });
const Line = z.union([
  z.object({ type: z.enum(['stdout', 'stderr']), text: z.string() }),
  z.object({ type: z.literal('error'), name: z.string(), value: z.string() }),
]);

/** Collects pieces up to a limit, and then gives nothing. */
class Bounded {
  #pieces: Buffer[] = [];
  #length = 0;

  add(piece: Buffer): void {
    if ((this.#length += piece.length) <= MAX_PARSED_BYTES) this.#pieces.push(piece);
  }

  takeJson(): unknown {
    const [pieces, fits] = [this.#pieces, this.#length <= MAX_PARSED_BYTES];
    [this.#pieces, this.#length] = [[], 0];
    return fits ? parseJson(Buffer.concat(pieces).toString()) : undefined;
  }
}

export class CodeStep {
  readonly #sandbox: Recorded;
  readonly #output = new OutputTail();
  #key: string | undefined;
  #ending: Promise<void> | undefined;
  #failure: StepOutcome | undefined;

  /** Make it in the same turn of the event loop in which `req` is piped. */
  constructor(sandbox: Recorded, req: IncomingMessage) {
    this.#sandbox = sandbox;
    const body = new Bounded();
    req.on('data', (piece: Buffer) => body.add(piece));
    req.once('end', () => {
      if (this.#ending) return;
      this.#key = beginStep(sandbox, { kind: 'code', command: Request.safeParse(body.takeJson()).data?.code });
    });
  }

  /** Passes the answer on. Clients take its end as the run's, so that waits for the checkpoint. */
  follow({ statusCode }: IncomingMessage): Transform {
    const line = new Bounded();
    if (statusCode !== 200) this.#failure = { error: `The interpreter answered ${statusCode}.` };
    return new Transform({
      transform: (chunk: Buffer, _encoding, done) => {
        let start = 0;
        for (let end; (end = chunk.indexOf(LINE_END, start)) >= 0; start = end + 1) {
          line.add(chunk.subarray(start, end));
          this.#read(line.takeJson());
        }
        line.add(chunk.subarray(start));
        done(null, chunk);
      },
      flush: (done) => {
        this.#end(this.#failure ?? { exitCode: 0 }).then(
          () => done(),
          (error: unknown) => done(null, statusCode === 200 ? errorLine('NotDurable', messageOf(error)) : undefined),
        );
      },
    });
  }

  /** Call it when the exchange is over, however that came. */
  close(): void {
    this.#end({ cause: 'interrupted' }).catch(() => undefined);
  }

  #read(json: unknown): void {
    const line = Line.safeParse(json).data;
    if (!line) return;
    if (line.type !== 'error') return this.#output.add(Buffer.from(line.text), line.type);
    const told = `${line.name}: ${line.value}`;
    const isOutOfMemory = /^(MemoryError|KernelEnded.*ran out of memory)/.test(told);
    const cause = isOutOfMemory ? 'out-of-memory' : told.includes('No space left') ? 'disk-full' : undefined;
    // Its text is output, which is not kept unless that was asked for.
    this.#output.add(Buffer.from(`${told}\n`), 'stderr');
    this.#failure = { exitCode: 1, error: line.name, cause };
  }

  #end(outcome: StepOutcome): Promise<void> {
    const [sandbox, key] = [this.#sandbox, this.#key];
    const durable = (): Promise<void> | undefined =>
      key === undefined ? undefined : sandbox.steps?.end(key, { ...outcome, ...this.#output.text });
    return (this.#ending ??= beforeAnswer(sandbox, durable()));
  }
}
