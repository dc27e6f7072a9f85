import type { ImageLayer } from '../domain/images/image.ts';
import type { Layer } from '../domain/layer.ts';
import type { Conversion, DriveRef, ImageQuery, ImageRef, Images, SealedImage } from '../host/builds/images.ts';
import type { LongWork } from './build-work.ts';

export type { Conversion, ImageQuery, ImageRef, SealedImage };

/** Those that any host can run. */
export interface RegistryActivities {
  inspectImage(query: ImageQuery): Promise<SealedImage | undefined>;
  resolveImage(ref: ImageRef): Promise<SealedImage>;
}

export interface ImageActivities {
  findLayers(
    request: ImageRef & { sources: ImageLayer[]; done: Layer[] },
  ): Promise<{ layers: Layer[]; next?: Conversion }>;
  convertLayer(request: Conversion & { layerId: string }): Promise<Layer>;
  saveImageDisk(request: { buildId: string; snapshotId: string; layers: Layer[]; image?: SealedImage }): Promise<void>;
  saveDriveDisk(request: DriveRef & { snapshotId: string; layers: Layer[]; image?: SealedImage }): Promise<void>;
}

/** A registry call has already been retried when it fails. */
const ONCE = { attempts: 1 };

export const createRegistryActivities = (images: Images, long: LongWork): RegistryActivities => ({
  inspectImage: long((query) => images.inspect(query), ONCE),
  resolveImage: long((ref) => images.resolvePlanned(ref), ONCE),
});

export const createImageActivities = (images: Images, long: LongWork): ImageActivities => ({
  findLayers: long(({ sources, done, ...ref }) => images.findLayers(ref, sources, done)),
  convertLayer: long(({ layerId, ...conversion }) => images.convert(conversion, layerId)),
  saveImageDisk: long(({ buildId, snapshotId, layers, image }) => images.saveDisk(buildId, snapshotId, layers, image)),
  saveDriveDisk: long(({ snapshotId, layers, image, ...ref }) => images.saveDrive(ref, snapshotId, layers, image)),
});
