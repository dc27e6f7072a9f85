import type { Client } from '@temporalio/client';
import { LRUCache } from 'lru-cache';
import type { SealedImage } from '../../activities/images.ts';
import type { InspectedImage } from '../../domain/builds/docker.ts';
import type { BuildSize } from '../../domain/builds/record.ts';
import { type CreateDrives, EMPTY_IMAGE } from '../../domain/drives.ts';
import { AenvError, isKind } from '../../domain/errors.ts';
import { derivedId } from '../../domain/ids.ts';
import type { RegistryCredentials } from '../../domain/images/credentials.ts';
import { type Digest, ImageConfig } from '../../domain/images/image.ts';
import { formatImageReference, type ImageReference, parseImageReference } from '../../domain/images/reference.ts';
import { detailsOf, summaryOf } from '../../domain/labels.ts';
import { isId, SHARED_QUEUE } from '../../domain/names.ts';
import type { ClusterSecret } from '../../domain/secrets.ts';
import { type Owned, scopeOf } from '../../domain/teams.ts';
import { type Build, DEFAULT_TAG, parseTemplateReference, type Template } from '../../domain/template.ts';
import { BuildCache, type KnownImage } from '../../store/build-cache.ts';
import { versionOf } from '../../store/catalog.ts';
import type { ObjectStore } from '../../store/object-store.ts';
import { within } from '../../temporal/deadline.ts';
import { failureOf } from '../../temporal/failures.ts';
import { SingleFlight } from '../../util/single-flight.ts';
import type { inspectImage } from '../../workflows/build/images.ts';
import type { BuildService } from './builds.ts';
import { drivesFor } from './plans.ts';
import type { TeamCatalog } from './team-catalog.ts';

const INSPECT_TIMEOUT_MS = 180_000;
/** How long creates share a look-up, and so how late they may notice that a tag has moved. */
export const LOOK_UP_TTL_MS = 5_000;
const MAX_RECENT = 10_000;

export interface ImageTemplatesOptions {
  client: Client;
  store: ObjectStore;
  secret: ClusterSecret;
  builds: BuildService;
}

export interface FoundTemplate {
  template: Template;
  build: Build;
}

const pinned = (reference: ImageReference, digest: Digest): string => formatImageReference({ ...reference, digest });

/** A registry's host, a tag or a digest. A bare name could be a mistyped template, and must not run a stranger's image. */
const looksLikeImage = (text: string): boolean => /[:@]|^([^/]*\.[^/]*|localhost)\//.test(text);

/** What a snapshot or a build is called, which stays a template's name after it has been deleted. */
const looksLikeOurs = (text: string): boolean =>
  /^default\/|:(default|[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12})$/i.test(text) || isId(text.split(':')[0] ?? '');

/** For a name whose template lacks the tag. In full, an image's name cannot be taken for a template's. */
function imageRemedy(text: string): string {
  try {
    return ` If you mean the image, write ${formatImageReference(parseImageReference(text))}.`;
  } catch {
    return '';
  }
}

/** A machine gets its drives at its boot, and a template has booted already. */
export function asItIs<Found>(found: Found | undefined, drives: CreateDrives): Found | undefined {
  if (!found || drives.length === 0) return found;
  const remedy = 'give an image, or build a template with fromTemplate and attachedDrives';
  throw new AenvError('invalid', `attachedDrives: cannot be added to a template, snapshot or checkpoint; ${remedy}`);
}

/** Templates that are made of an image when a sandbox first asks for it. Each team has its own, and its own look-ups. */
export class ImageTemplates {
  readonly #options: ImageTemplatesOptions;
  readonly #cache: BuildCache;
  readonly #lookUps = new SingleFlight<Digest>();
  readonly #recent = new LRUCache<string, Digest>({
    max: MAX_RECENT,
    ttl: LOOK_UP_TTL_MS,
    ttlResolution: 0,
    perf: performance,
  });
  readonly #builds = new SingleFlight<FoundTemplate>();

  constructor(options: ImageTemplatesOptions) {
    this.#options = options;
    this.#cache = new BuildCache(options.store);
  }

  /** What a create's `templateID` stands for: a template, or else an image at `size` and with `drives`. */
  async find(visible: TeamCatalog, text: string, size: BuildSize, drives: CreateDrives): Promise<FoundTemplate> {
    const notFound = (more = ''): AenvError => new AenvError('not-found', `Template '${text}' was not found.${more}`);
    const reference = parseTemplateReference(text);
    const template = reference && (await visible.find(reference.name));
    const found = asItIs(reference && versionOf(template, reference.tag), drives);
    if (found) return found;
    if (!looksLikeImage(text) || (reference && looksLikeOurs(text))) throw notFound();
    if (reference && (template ?? visible.localName(reference.name) !== reference.name))
      throw notFound(imageRemedy(text));
    let image: ImageReference;
    let digest: Digest;
    try {
      image = parseImageReference(text);
      digest = await this.#digestOf(visible, image);
    } catch (error) {
      if (!reference || !(error instanceof AenvError) || error.kind === 'unavailable') throw error;
      throw notFound(` Nor can it be pulled: ${error.message}`);
    }
    return this.#templateOf(visible, image, digest, size, await this.#pinDrives(visible, drives));
  }

  async ofImage(visible: TeamCatalog, text: string, size: BuildSize, drives: CreateDrives): Promise<FoundTemplate> {
    const image = parseImageReference(text);
    const [digest, withDigests] = await Promise.all([this.#digestOf(visible, image), this.#pinDrives(visible, drives)]);
    return this.#templateOf(visible, image, digest, size, withDigests);
  }

  async inspect({ teamId }: Owned, text: string, credentials?: RegistryCredentials): Promise<InspectedImage> {
    const reference = parseImageReference(text);
    const { digest, sealedConfig } = await this.#ask(formatImageReference(reference), { teamId, credentials });
    const { env, entrypoint, cmd, shell, onBuild } = this.#options.secret.decrypt(sealedConfig, ImageConfig);
    return { image: pinned(reference, digest), env, entrypoint, cmd, shell, onBuild };
  }

  #pinDrives(owner: Owned, drives: CreateDrives): Promise<CreateDrives> {
    return Promise.all(
      drives.map(async (drive) => {
        if (drive.source.image === EMPTY_IMAGE) return drive;
        const reference = parseImageReference(drive.source.image);
        return { ...drive, source: { image: pinned(reference, await this.#digestOf(owner, reference)) } };
      }),
    );
  }

  /** Creates bring no credentials, so a team's may share one answer. A look-up that has them must not come here. */
  async #digestOf({ teamId }: Owned, reference: ImageReference): Promise<Digest> {
    const key = [formatImageReference(reference), ...scopeOf({ teamId })].join(' ');
    const recent = this.#recent.get(key);
    if (recent) return recent;
    return this.#lookUps.run(key, async () => {
      const digest = await this.#lookUp({ teamId }, reference);
      this.#recent.set(key, digest);
      return digest;
    });
  }

  /** A tag may have moved, so its registry is asked. While that fails to answer, its last answer stands. */
  async #lookUp({ teamId }: Owned, reference: ImageReference): Promise<Digest> {
    const image = formatImageReference(reference);
    const known = await this.#cache.knownImage(image, teamId);
    if (known && reference.digest) return known.digest;
    try {
      const found = await this.#ask(image, { teamId, known });
      if (found.digest !== known?.digest || found.rootDigest !== known.rootDigest)
        await this.#cache.saveImage(image, found, teamId);
      return found.digest;
    } catch (error) {
      if (known && isKind(error, 'failed')) return known.digest;
      throw error;
    }
  }

  /** Gives `known` back if the image has not changed since. */
  async #ask<Known extends KnownImage = never>(
    image: string,
    { teamId, credentials, known }: Owned & { credentials?: RegistryCredentials; known?: Known },
  ): Promise<SealedImage | Known> {
    const { client, secret } = this.#options;
    const knownRoot = known?.rootDigest;
    const query = { teamId, image, knownRoot, sealedCredentials: credentials && secret.encrypt(credentials) };
    const subject = JSON.stringify([image, credentials, knownRoot, ...scopeOf({ teamId })]);
    try {
      const found = await within(client, INSPECT_TIMEOUT_MS, () =>
        client.workflow.execute<typeof inspectImage>('inspectImage', {
          workflowId: `inspect/${derivedId(secret.token('inspect', subject))}`,
          workflowIdConflictPolicy: 'USE_EXISTING',
          taskQueue: SHARED_QUEUE,
          staticSummary: summaryOf('Look up', image),
          staticDetails: detailsOf({ Image: image, 'Last known digest': knownRoot }),
          args: [query],
        }),
      );
      // Only a query with `knownRoot` gets no image.
      return found ?? (known as Known);
    } catch (error) {
      throw failureOf(error);
    }
  }

  #templateOf(
    visible: TeamCatalog,
    reference: ImageReference,
    digest: Digest,
    size: BuildSize,
    attachedDrives: CreateDrives,
  ): Promise<FoundTemplate> {
    const { builds } = this.#options;
    const { teamId } = visible;
    const sizeName = `${size.cpuCount} ${size.memoryMiB} ${size.diskMiB ?? 'default'}`;
    const drives = drivesFor(attachedDrives);
    const templateId = derivedId(
      'image',
      digest,
      sizeName,
      ...scopeOf(visible),
      ...(drives ? [JSON.stringify(drives)] : []),
    );
    const find = async (): Promise<FoundTemplate | undefined> =>
      versionOf(await visible.findOwn(templateId), DEFAULT_TAG);
    return this.#builds.run(templateId, async () => {
      const known = await find();
      if (known) return known;
      const name = formatImageReference(reference);
      const record = await builds.request({ teamId, templateId, name, tags: [DEFAULT_TAG], size });
      const stages = [{ from: { image: pinned(reference, digest) }, steps: [] }];
      // Creates through other API servers ask for the same build, and share its run.
      await builds
        .start(record, { stages, drives, start: {}, force: false }, templateId)
        .catch((error: unknown) => builds.giveUp(record, error));
      await builds.finished(record.id);
      const built = await find();
      if (!built) throw new AenvError('conflict', `The template of ${name} was deleted as it was made; try again.`);
      return built;
    });
  }
}
