// Hands a build to the server, and follows it.
import { createReadStream, createWriteStream } from 'node:fs';
import { stat } from 'node:fs/promises';
import { buffer } from 'node:stream/consumers';
import { pipeline } from 'node:stream/promises';
import { stripVTControlCharacters } from 'node:util';
import { createGzip } from 'node:zlib';
import { z } from 'zod';
import { BuildDrives, DockerBuild } from '../../domain/builds/docker.ts';
import { EMPTY_IMAGE } from '../../domain/drives.ts';
import { AenvError } from '../../domain/errors.ts';
import { describeIssues } from '../../domain/record.ts';
import { DEFAULT_TAG, parseTemplateReference } from '../../domain/template.ts';
import { type Api, poll, route } from './api.ts';
import { addArchive, localPath } from './archives.ts';
import type { DriveOptions } from './drives.ts';
import { send } from './http.ts';
import { loginFor } from './logins.ts';
import { note, print } from './output.ts';
import { counting, withProgress } from './progress.ts';
import { resourceFields, type ResourceOptions } from './resources.ts';
import type { Uploads } from './uploads.ts';

const BuildIds = z.object({ templateID: z.string(), buildID: z.string() });
type BuildIds = z.infer<typeof BuildIds>;

const Requested = BuildIds.extend({ aliases: z.array(z.string()), tags: z.array(z.string()) });
const Slot = z.object({ present: z.boolean(), url: z.url().nullish() });
const Status = z.object({
  status: z.string(),
  logEntries: z.array(z.object({ message: z.string() })),
  reason: z.object({ message: z.string() }).nullish(),
});

export interface SubmitOptions extends ResourceOptions, DriveOptions {
  name: string;
  init?: boolean;
  startCmd?: string;
  readyCmd?: string;
  probe?: number;
  detach?: boolean;
  timeout?: number;
}

/** With `otherNames`, the server chooses a name that replaces no other source's template. */
export interface PullSource {
  source: string;
  otherNames?: string[];
}

export function checkName(name: string): void {
  if (parseTemplateReference(name)) return;
  throw new AenvError('invalid', `"${name}" cannot name a template; give --name letters, digits, "-" and "_".`);
}

async function gzipped(path: string, uploads: Uploads): Promise<string> {
  if ((await buffer(createReadStream(path, { end: 1 }))).toString('hex') === '1f8b') return path;
  const packed = uploads.newPath();
  await pipeline(createReadStream(path), createGzip({ level: 1 }), createWriteStream(packed));
  return packed;
}

async function sendUploads(api: Api, templateID: string, uploads: Uploads, images: string[]): Promise<void> {
  for (const [index, [hash, plain]] of [...uploads.paths].entries()) {
    const { present, url } = await api.get(route`/templates/${templateID}/files/${hash}`, Slot);
    if (present) continue;
    if (!url) throw new AenvError('failed', 'The server gave no place to upload to; check its version.');
    const title = `Uploading archive ${index + 1} of ${uploads.paths.size}`;
    await withProgress(title, async (progress) => {
      const path = images.includes(hash) ? plain : await gzipped(plain, uploads);
      const { size } = await stat(path);
      // The URL that reached the server is known to work, which its own idea of its address is not.
      const { pathname, search } = new URL(url);
      const body = counting(progress, createReadStream(path), size);
      const headers = { 'content-length': String(size), 'content-type': 'application/octet-stream' };
      (await send(new URL(api.url + pathname + search), { method: 'PUT', headers, body })).resume();
      progress.log(`${title}: ${progress.detail}`);
    });
  }
}

async function drivesOf({ drive: given }: DriveOptions, uploads: Uploads): Promise<BuildDrives | undefined> {
  if (!given) return undefined;
  const drives: BuildDrives = [];
  for (const drive of given) {
    const { image } = drive.source;
    const path = await localPath(image);
    const source = path
      ? { archive: await withProgress(`Reading ${path}`, () => addArchive(path, uploads)) }
      : { image, login: image === EMPTY_IMAGE ? undefined : await loginFor(image, process.env) };
    drives.push({ ...drive, source });
  }
  const { error } = BuildDrives.safeParse(drives);
  if (error) throw new AenvError('invalid', `--drive ${describeIssues(error)}.`);
  return drives;
}

/** Shows a build's log until it ends. Leaving early does not stop the build. */
export async function follow(
  api: Api,
  { templateID, buildID }: BuildIds,
  name: string,
  timeout?: number,
): Promise<void> {
  const deadline = Date.now() + (timeout ?? Infinity) * 1000;
  let offset = 0;
  await withProgress(`Building ${name}`, (progress) =>
    poll(async () => {
      for (;;) {
        const path = route`/templates/${templateID}/builds/${buildID}/status?logsOffset=${offset}`;
        const { status, logEntries, reason } = await api.get(path, Status);
        offset += logEntries.length;
        for (const { message } of logEntries) {
          for (const line of stripVTControlCharacters(message).trimEnd().split(/\r*\n/)) {
            progress.log(line.replace(/^.*\r/s, '').replaceAll('\t', '    '));
          }
        }
        if (status !== 'ready' && status !== 'error' && Date.now() > deadline) {
          const remedy = `it goes on, and \`aenv template watch ${name}\` follows it`;
          throw new AenvError('failed', `The build has not finished in ${timeout ?? 0} s; ${remedy}.`);
        }
        if (logEntries.length > 0) continue;
        if (status !== 'error') return status === 'ready';
        // The rest of a reason repeats the output above.
        throw new AenvError('failed', `The build failed: ${reason?.message.split('\n')[0] ?? 'see its log above.'}`);
      }
    }),
  );
  note(`Template ${name} is ready; \`aenv start ${name}\` starts a sandbox.`);
}

/** The options' commands win over the plan's, and an empty one removes it. Prints the template's id. */
export async function submit(
  api: Api,
  plan: DockerBuild,
  uploads: Uploads,
  options: SubmitOptions & { pull?: PullSource; public?: true },
): Promise<void> {
  const { pull, startCmd, readyCmd, probe, detach, timeout } = options;
  const keepsReadyCmd = startCmd === undefined && probe === undefined;
  const { data: build, error } = DockerBuild.safeParse({
    ...plan,
    startCmd: (startCmd ?? plan.startCmd) || undefined,
    // Whoever names a command, or says what ready means, wants it to run.
    startMayFail: (keepsReadyCmd && !readyCmd && plan.startMayFail) || undefined,
    readyCmd: (readyCmd ?? (keepsReadyCmd ? plan.readyCmd : undefined)) || undefined,
    attachedDrives: await drivesOf(options, uploads),
    init: options.init,
    readyPort: probe,
  });
  if (error) throw new AenvError('invalid', `The build is too large (${describeIssues(error)}); split it.`);

  const request = { name: options.name, pull, public: options.public, ...resourceFields(options) };
  const ids = await api.post('/v3/templates', request, Requested);
  // Without its tag, a name that the server chose would stand for another image.
  const tag = pull?.otherNames && !ids.tags.includes(DEFAULT_TAG) ? `:${ids.tags.join()}` : '';
  const name = pull?.otherNames ? ids.aliases.join() + tag : options.name;
  // The server reads an image's layers by position, which gzip would make slow.
  const sources = [
    ...build.stages.map(({ from }) => from),
    ...(build.attachedDrives ?? []).map(({ source }) => source),
  ];
  await sendUploads(
    api,
    ids.templateID,
    uploads,
    sources.flatMap((from) => ('archive' in from ? from.archive : [])),
  );
  await api.send('POST', route`/v2/templates/${ids.templateID}/builds/${ids.buildID}`, build);
  if (detach) note(`The build has begun; \`aenv template watch ${name}\` follows it.`);
  else await follow(api, ids, name, timeout);
  print(ids.templateID + tag);
}
