// Workflow histories on disk: histories/<release>/<name>.json.gz, in the JSON that Temporal's own tools read.
import { globSync, mkdirSync, readFileSync, rmSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { gunzipSync, gzipSync } from 'node:zlib';
import { historyToJSON } from '@temporalio/common/lib/proto-utils';

const FOLDER = join(import.meta.dirname, 'histories');

/** Stack traces name files of the machine that made the recording, and no workflow reads one. */
export const toJson = (history) =>
  JSON.parse(historyToJSON(history), (key, value) => (key === 'stackTrace' ? undefined : value));

export const startOf = (history) => history.events[0].workflowExecutionStartedEventAttributes;

/** All that a history says, with its payloads decoded. */
export const textOf = (history) =>
  JSON.stringify(history, (key, value) =>
    key === 'data' && typeof value === 'string' ? Buffer.from(value, 'base64').toString() : value,
  );

/** Replaces those of this release, and leaves the others'. */
export function writeHistories(release, histories) {
  const folder = join(FOLDER, release);
  rmSync(folder, { recursive: true, force: true });
  mkdirSync(folder, { recursive: true });
  for (const [name, history] of Object.entries(histories)) {
    writeFileSync(join(folder, `${name}.json.gz`), gzipSync(JSON.stringify(history), { level: 9 }));
  }
}

export const readHistories = () =>
  globSync('*/*.json.gz', { cwd: FOLDER })
    .sort()
    .map((name) => ({ name, history: JSON.parse(gunzipSync(readFileSync(join(FOLDER, name))).toString()) }));
