import { setTimeout as sleep } from 'node:timers/promises';
import { gunzipSync, gzipSync } from 'node:zlib';
import { WorkflowFailedError } from '@temporalio/client';
import pLimit from 'p-limit';
import { z } from 'zod';
import { RegistryLogin } from '../../domain/builds/docker.ts';
import type { ImportInput, ImportProgress } from '../../domain/builds/import.ts';
import type { BuildSize } from '../../domain/builds/record.ts';
import { isKind } from '../../domain/errors.ts';
import { pullNamesOfImage } from '../../domain/images/pull-names.ts';
import { parseImageReference } from '../../domain/images/reference.ts';
import type { ClusterSecret } from '../../domain/secrets.ts';
import { teamIdOf } from '../../domain/teams.ts';
import { parseTemplateReference } from '../../domain/template.ts';
import { failureOf } from '../../temporal/failures.ts';
import { messageOf } from '../../util/errors.ts';
import type { Services } from '../services.ts';
import { workOf } from './plans.ts';
import { earlierPull, type Pull, requestPull, type Stores } from './pull-names.ts';

const RETRY_MS = 3_000;
/** Every create reads its template's whole record, so a repository with more tags gets a template for each. */
const MAX_TAGS_PER_TEMPLATE = 100;
/** With these, the result stays within Temporal's limit for a payload. */
const MAX_FAILURES = 1_000;
const MAX_MESSAGE_LENGTH = 300;

/** `logins` are by registry. */
const ImageList = z.object({ images: z.array(z.string()), logins: z.record(z.string(), RegistryLogin) });
export type ImageList = z.infer<typeof ImageList>;

export const sealList = (secret: ClusterSecret, list: ImageList): string =>
  secret.encrypt(gzipSync(JSON.stringify(list)).toString('base64'));

const unsealList = (secret: ClusterSecret, sealed: string): ImageList =>
  ImageList.parse(JSON.parse(gunzipSync(Buffer.from(secret.decrypt(sealed, z.string()), 'base64')).toString()));

export type ImporterOptions = Pick<Services, 'keyring' | 'catalogOf' | 'builds' | 'secret'>;

type Patiently = <T>(step: () => Promise<T>) => Promise<T>;

function pullOf(image: string, size: BuildSize, isCrowded: boolean): Pull {
  const { source, names, tag } = pullNamesOfImage(image);
  // A repository's name may be too long for a template, but the last of `names` never is.
  const usable = names.flatMap((name) => parseTemplateReference(name)?.name ?? []);
  return { source, names: isCrowded ? usable.slice(-1) : usable, tag: tag.toLowerCase(), size };
}

const repositoryOf = (image: string): string => parseImageReference(image).repository;

/** A full fleet or an outage would otherwise fail the rest of the list within seconds. */
function isPassing(error: unknown): boolean {
  return isKind(failureOf(error), 'exhausted', 'unavailable') && !(error instanceof WorkflowFailedError);
}

async function pullOne(
  options: Stores & Pick<Services, 'secret'>,
  pull: Pull,
  { logins }: ImageList,
  { patiently, signal }: { patiently: Patiently; signal: AbortSignal },
): Promise<'pulled' | 'present'> {
  const { visible, builds, secret } = options;
  if (await patiently(() => earlierPull(options, pull))) return 'present';
  const { registry } = parseImageReference(pull.source);
  const login = Object.hasOwn(logins, registry) ? logins[registry] : undefined;
  const work = await workOf({ stages: [{ from: { image: pull.source }, login, steps: [] }] }, visible, secret);
  const record = await patiently(() => requestPull(options, pull));
  await patiently(() => builds.start(record, work)).catch(async (error: unknown) => {
    // It was only waiting for its turn, so it is no failure of its template.
    if (signal.aborted) await builds.records.unlist(record);
    return builds.giveUp(record, error);
  });
  await patiently(() => builds.finished(record.id, signal));
  return 'pulled';
}

/** Does an import's work. Once `signal` aborts it starts no more pulls, and leaves those under way to finish. */
export async function pullAll(
  { keyring, catalogOf, builds, secret }: ImporterOptions,
  { teamId, sealedList, size, concurrency }: ImportInput,
  progress: ImportProgress,
  signal: AbortSignal,
): Promise<void> {
  const list = unsealList(secret, sealedList);
  const patiently: Patiently = async (step) => {
    for (; ; await sleep(RETRY_MS, undefined, { signal })) {
      try {
        return await step();
      } catch (error) {
        if (!isPassing(error)) throw error;
        progress.waitingFor = messageOf(failureOf(error));
      }
    }
  };
  const byRepository = Map.groupBy(list.images, repositoryOf);
  await pLimit(concurrency).map(list.images, async (image) => {
    signal.throwIfAborted();
    const isCrowded = (byRepository.get(repositoryOf(image))?.length ?? 0) > MAX_TAGS_PER_TEMPLATE;
    try {
      const team = await patiently(() => keyring.team(teamIdOf({ teamId })));
      const options = { visible: catalogOf({ team, isRoot: false }), builds, secret };
      progress[await pullOne(options, pullOf(image, size, isCrowded), list, { patiently, signal })]++;
    } catch (error) {
      signal.throwIfAborted();
      const message = messageOf(failureOf(error)).slice(0, MAX_MESSAGE_LENGTH).toWellFormed();
      if (++progress.failed <= MAX_FAILURES) progress.failures.push({ image, message });
    }
    progress.waitingFor = undefined;
  });
}
