// What a sandbox did, also after its end.
import { createTwoFilesPatch, FILE_HEADERS_ONLY } from 'diff';
import { z } from 'zod';
import { AenvError } from '../../domain/errors.ts';
import { Metric, SandboxLogEntry } from '../../domain/telemetry.ts';
import { type Change, Diff } from '../../domain/timeline/changes.ts';
import { parseCheckpointName } from '../../domain/timeline/checkpoints.ts';
import { StepView } from '../../domain/timeline/steps.ts';
import { formatBytes, formatDuration } from '../../util/format.ts';
import { printable } from '../../util/printable.ts';
import { type Api, route } from './api.ts';
import { sandboxIdEvenIfEnded } from './ids.ts';
import { formatTime, note, type OutputOptions, printJson, printList, wantsJson } from './output.ts';

const SHOWN_COMMAND_LENGTH = 100;
const LOG_PAGE = 1000;
/** Two long texts with nothing in common take minutes to align. */
const ALIGN_TIMEOUT_MS = 5_000;

const Steps = z.object({ steps: z.array(StepView) }).transform((page) => page.steps);
const Log = z.object({ logs: z.array(SandboxLogEntry) });

const pathOf = async (api: Api, prefix: string): Promise<string> =>
  route`/sandboxes/${await sandboxIdEvenIfEnded(api, prefix)}`;

function subjectOf({ command, path, paths }: StepView): string {
  const text = command ?? paths?.join(' ') ?? path ?? '';
  return text.length > SHOWN_COMMAND_LENGTH ? `${text.slice(0, SHOWN_COMMAND_LENGTH)}...` : text;
}

export async function steps(api: Api, prefix: string, options: OutputOptions): Promise<void> {
  const all = await api.pages(`${await pathOf(api, prefix)}/steps`, Steps);
  if (wantsJson(options)) return printJson({ steps: all });
  printList(all, options, {
    STEP: (step) => step.number,
    KIND: (step) => step.kind,
    STARTED: (step) => formatTime(step.startedAt),
    TOOK: ({ durationMs }) => (durationMs === null ? undefined : formatDuration(durationMs)),
    EXIT: ({ exitCode, error }) => exitCode ?? (error && 'failed'),
    CAUSE: (step) => step.cause ?? (step.error?.startsWith('exit status') ? undefined : step.error),
    ...(all.some(({ checkpointBefore }) => checkpointBefore) && {
      'STARTED FROM': (step: StepView) => step.checkpointBefore ?? undefined,
    }),
    WHAT: subjectOf,
  });
}

export async function logs(api: Api, prefix: string, options: OutputOptions): Promise<void> {
  const path = `/v2${await pathOf(api, prefix)}/logs`;
  const entries: SandboxLogEntry[] = [];
  for (let cursor = 0; ;) {
    const { logs: page } = await api.get(`${path}?direction=forward&limit=${LOG_PAGE}&cursor=${cursor}`, Log);
    const last = page.at(-1)?.timestamp;
    // The next page begins with all entries of this one's last millisecond.
    const whole = page.length < LOG_PAGE ? page : page.filter(({ timestamp }) => timestamp !== last);
    entries.push(...whole);
    if (last === undefined || whole.length === 0 || whole.length === page.length) break;
    cursor = Date.parse(last);
  }
  printList(entries, options, {
    TIME: (entry) => formatTime(entry.timestamp),
    LEVEL: (entry) => entry.level,
    STEP: ({ fields }) => fields.step,
    MESSAGE: ({ message, fields }) =>
      [message, fields.command ?? fields.status ?? fields.detail].filter(Boolean).join(': '),
  });
}

export async function metrics(api: Api, prefix: string, options: OutputOptions): Promise<void> {
  printList(await api.get(`${await pathOf(api, prefix)}/metrics`, z.array(Metric)), options, {
    TIME: (sample) => formatTime(sample.timestamp),
    CPU: (sample) => `${sample.cpuUsedPct}%`,
    MEMORY: ({ memUsed, memTotal }) => `${formatBytes(memUsed)} / ${formatBytes(memTotal)}`,
    DISK: ({ diskUsed, diskTotal }) => `${formatBytes(diskUsed)} / ${formatBytes(diskTotal)}`,
  });
}

interface DiffOptions extends OutputOptions {
  from?: number;
  to?: number;
  step?: number;
  path?: string;
  patch?: boolean;
}

/** Steps may overlap, so the checkpoint before one is not always that of the number before it. */
async function spanOfStep(api: Api, path: string, number: number): Promise<{ from: number; to: number }> {
  const [step] = await api.get(`${path}/steps?limit=1&nextToken=${number}`, Steps);
  if (!step) throw new AenvError('not-found', `The sandbox has no step ${number}; see \`aenv steps\`.`);
  return { from: parseCheckpointName(step.checkpointBefore ?? '')?.step ?? 0, to: number };
}

function patchOf({ path, change, text }: Change): string {
  const name = printable(path);
  const [old, next] = [change === 'added' ? '/dev/null' : `a${name}`, change === 'deleted' ? '/dev/null' : `b${name}`];
  const options = { context: 3, timeout: ALIGN_TIMEOUT_MS, headerOptions: FILE_HEADERS_ONLY };
  const isShown = text && text.before !== text.after;
  const patch = isShown && createTwoFilesPatch(old, next, text.before, text.after, undefined, undefined, options);
  if (!patch) return `# ${change}: ${name}\n`;
  // A guest wrote this, and a terminal would obey its control characters. A file gets them, so that the patch applies.
  return process.stdout.isTTY ? patch.replace(/[^\n\t]+/g, printable) : patch;
}

export async function diff(api: Api, prefix: string, options: DiffOptions): Promise<void> {
  const path = await pathOf(api, prefix);
  const { from, to } = options.step === undefined ? options : await spanOfStep(api, path, options.step);
  const given = Object.entries({ from, to, path: options.path, text: options.patch }).filter(
    ([, value]) => value !== undefined,
  );
  const query = new URLSearchParams(given.map(([name, value]): [string, string] => [name, String(value)]));
  const answer = await api.get(`${path}/diff?${query.toString()}`, Diff);
  if (answer.truncated) note('aenv: warning: more has changed than is shown; narrow it with --path.');
  if (options.patch) return answer.changes.forEach((change) => process.stdout.write(patchOf(change)));
  if (wantsJson(options)) return printJson(answer);
  printList(answer.changes, options, {
    CHANGE: (row) => row.change,
    SIZE: ({ size }) => (size > 0 ? formatBytes(size) : undefined),
    PATH: (row) => row.path,
  });
}
