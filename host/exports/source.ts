// The layers of the image that a snapshot began as.
import { AenvError } from '../../domain/errors.ts';
import type { ImageBlob } from '../../domain/images/image.ts';
import { type ImageReference, parseImageReference } from '../../domain/images/reference.ts';
import type { Origin } from '../../domain/manifest.ts';
import type { RegistrySource } from '../images/registry-source.ts';
import type { Chunks } from '../images/source.ts';
import type { SourceImage } from './image.ts';

/** Docker cannot stack more than 125. */
const MAX_SOURCE_LAYERS = 124;

/** The source's layers cannot be had. Its message is a clause that says why. It is never retried. */
export class NoSource extends AenvError {
  constructor(reason: string) {
    super('failed', reason);
  }
}

/** A cancellation or a bug stays what it is. */
function unreadable(name: string, error: unknown): never {
  if (!(error instanceof AenvError)) throw error;
  throw new NoSource(`${name} cannot be read: ${error.message.replace(/\.$/, '')}`);
}

/** It asks the registry even if the target has every layer, so that no team gets an image that it could not pull. */
export async function sourceOf(
  origin: Origin | undefined,
  open: (reference: ImageReference) => RegistrySource,
  signal: AbortSignal,
): Promise<SourceImage> {
  if (!origin) throw new NoSource('no image that this team has pulled is known to be its source');
  const { image: name } = origin;
  if (name === undefined) throw new NoSource('its source image did not come from a registry');
  const from = parseImageReference(name);
  const source = open(from);
  const { image, configBytes } = await source
    .resolveWithConfig(signal)
    .catch((error: unknown) => unreadable(name, error));
  if (image.layers.some(({ format }) => format !== 'tar')) throw new NoSource(`${name} is in overlaybd form`);
  if (image.layers.length > MAX_SOURCE_LAYERS) throw new NoSource(`${name} has too many layers to take one more`);

  const read = (layer: ImageBlob) =>
    async function* (): Chunks {
      try {
        yield* source.streamBlob(layer, signal);
      } catch (error) {
        unreadable(name, error);
      }
    };
  const layers = image.layers.map((layer) => ({ ...layer, from, read: read(layer) }));
  return { name, digest: image.digest, config: configBytes, layers };
}
