// Runs `aenv-convert`, whose commands native/crates/convert/src/main.rs lists.
import { pipeline } from 'node:stream/promises';
import { execa, type Result } from 'execa';
import { z } from 'zod';
import { AenvError, ERROR_KINDS } from '../../domain/errors.ts';
import { quoted } from '../../domain/images/reference.ts';
import { exposeToOomKiller } from '../../util/oom.ts';
import { parseJson } from './oci.ts';
import type { Chunks } from './source.ts';

const Refusal = z.object({ failure: z.object({ kind: z.enum(ERROR_KINDS), reason: z.string() }) });

export interface ConverterCall {
  /** The path of `aenv-convert`. */
  program: string;
  /** Begins an error's sentence, such as `The disk cannot be resized`. */
  failure: string;
  signal?: AbortSignal;
}

/** An error from `input` comes before any that the program has about the stream's sudden end. */
export async function runConverter(call: ConverterCall, args: string[], input?: Chunks | Buffer[]): Promise<unknown> {
  const { program, failure, signal } = call;
  const child = execa(program, args, { cancelSignal: signal, killSignal: 'SIGKILL', reject: false });
  if (child.pid !== undefined) exposeToOomKiller(child.pid);
  let broken: { error: unknown } | undefined;
  async function* feed(): Chunks {
    try {
      yield* input ?? [];
    } catch (error) {
      broken = { error };
    }
  }
  // Not awaited: a program that has refused its input must not wait for more of it. That is also the only way to fail.
  pipeline(feed(), child.stdin).catch(() => undefined);
  const result = await child;
  signal?.throwIfAborted();
  if (broken) throw broken.error;
  return answerOf(failure, result);
}

type Ending = Pick<Result, 'failed' | 'code' | 'signal' | 'exitCode'> & { stdout: string; stderr: string };

/** The last line that the program printed, unless that or its end says that it failed. */
export function answerOf(failure: string, result: Ending): unknown {
  const answer = parseJson(result.stdout.slice(result.stdout.lastIndexOf('\n') + 1));
  const refusal = Refusal.safeParse(answer).data?.failure;
  if (refusal) throw new AenvError(refusal.kind, `${failure}: ${refusal.reason}.`);
  if (!result.failed) return answer;
  const ending = result.code ?? result.signal ?? `status ${result.exitCode}`;
  throw new AenvError('failed', `${failure}: aenv-convert ended with ${ending} and ${quoted(result.stderr)}.`);
}
