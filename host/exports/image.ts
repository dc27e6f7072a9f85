// The manifest and the config of an exported image, by the OCI image specification.
import { z } from 'zod';
import { derivedId } from '../../domain/ids.ts';
import type { Digest, ImageLayer } from '../../domain/images/image.ts';
import type { ContainerSettings } from '../../domain/images/settings.ts';
import type { Environment, Manifest } from '../../domain/manifest.ts';
import { parseJson } from '../images/oci.ts';
import type { OutgoingBlob } from '../images/registry-target.ts';
import { digestOf } from '../images/source.ts';

export const MANIFEST_TYPE = 'application/vnd.oci.image.manifest.v1+json';
const CONFIG_TYPE = 'application/vnd.oci.image.config.v1+json';
export const LAYER_TYPE = 'application/vnd.oci.image.layer.v1.tar';
const SNAPSHOT_ANNOTATION = 'aenv.snapshot';
const BASE_ANNOTATION = 'org.opencontainers.image.base';
const MAX_PORTS = 2 ** 17;

const History = z.object({ history: z.array(z.looseObject({ empty_layer: z.boolean().optional() })) });
const Exported = z.object({ layers: z.array(z.unknown()), annotations: z.record(z.string(), z.string()) });

export type OutgoingLayer = OutgoingBlob & Pick<ImageLayer, 'mediaType' | 'diffId'>;

export interface SourceImage {
  /** With its digest. */
  name: string;
  digest: Digest;
  config: Buffer;
  layers: OutgoingLayer[];
}

export interface Image {
  manifest: Buffer;
  config: OutgoingBlob;
  layers: OutgoingLayer[];
}

export interface ImageParts {
  snapshot: Pick<Manifest, 'id' | 'createdAt'>;
  source?: SourceImage;
  layer: OutgoingLayer;
  env: Environment;
  user: string;
  workdir: string;
  settings: ContainerSettings;
}

/** A snapshot's own id begins with its sandbox's, which may be all that it takes to reach that. */
const markOf = (snapshotId: string): string => derivedId('export', snapshotId);

/** How many layers an image has, if it is an export of that snapshot. */
export function layersOfExport(
  manifest: Buffer,
  snapshotId: string,
): { layers: number; sourceLayers: number } | undefined {
  const { layers = [], annotations = {} } = Exported.safeParse(parseJson(manifest)).data ?? {};
  if (annotations[SNAPSHOT_ANNOTATION] !== markOf(snapshotId) || layers.length === 0) return undefined;
  return { layers: layers.length, sourceLayers: layers.length - 1 };
}

/** Docker's types name the same bytes, and one that says nothing is gzip. */
const ociTypeOf = (mediaType: string): string =>
  mediaType.endsWith('tar') ? LAYER_TYPE : `${LAYER_TYPE}+${mediaType.endsWith('zstd') ? 'zstd' : 'gzip'}`;

/** The specification has no ranges. */
function singlePorts(ports: string[]): string[] {
  let left = MAX_PORTS;
  return ports.flatMap((port) => {
    const [, first, last, protocol] = /^(\d{1,5})-(\d{1,5})(\/\w+)$/.exec(port) ?? [];
    const length = Number(last) - Number(first) + 1;
    if (!(length > 0 && length <= left)) return port;
    left -= length;
    return Array.from({ length }, (_, index) => `${Number(first) + index}${protocol}`);
  });
}

const unlessEmpty = (list: string[] = []): string[] | undefined => (list.length > 0 ? list : undefined);
const setOf = (keys: string[] = []): object | undefined =>
  unlessEmpty(keys) && Object.fromEntries(keys.map((key) => [key, {}]));

/** Docker refuses a history that does not have one entry for each layer. */
function historyOf({ config, layers }: SourceImage): object[] {
  const { history = [] } = History.safeParse(parseJson(config)).data ?? {};
  return history.filter((entry) => !entry.empty_layer).length === layers.length ? history : layers.map(() => ({}));
}

function configOf({ snapshot, source, env, user, workdir, settings }: ImageParts, layers: OutgoingLayer[]): object {
  const created = snapshot.createdAt;
  return {
    created,
    architecture: 'amd64',
    os: 'linux',
    config: {
      // By its name, a runtime would look for an account, which an image need not have.
      User: user === 'root' ? undefined : user,
      Env: unlessEmpty(Object.entries(env).map(([name, value]) => `${name}=${value}`)),
      WorkingDir: workdir,
      Entrypoint: unlessEmpty(settings.entrypoint),
      Cmd: unlessEmpty(settings.cmd),
      ExposedPorts: setOf(singlePorts(settings.exposedPorts ?? [])),
      Volumes: setOf(settings.volumes),
      Labels: settings.labels,
      StopSignal: settings.stopSignal,
    },
    rootfs: { type: 'layers', diff_ids: layers.map(({ diffId }) => diffId) },
    history: [...(source ? historyOf(source) : []), { created, created_by: 'aenv snapshot export' }],
  };
}

export const blobOf = (bytes: Buffer): OutgoingBlob => ({
  digest: digestOf(bytes),
  size: bytes.length,
  read: () => bytes,
});

/** It follows from its parts alone: no time of the export is in it. */
export function imageOf(parts: ImageParts): Image {
  const { snapshot, source } = parts;
  const layers = [...(source?.layers ?? []), parts.layer];
  const config = blobOf(Buffer.from(JSON.stringify(configOf(parts, layers))));
  const manifest = {
    schemaVersion: 2,
    mediaType: MANIFEST_TYPE,
    config: { mediaType: CONFIG_TYPE, digest: config.digest, size: config.size },
    layers: layers.map(({ mediaType, digest, size }) => ({ mediaType: ociTypeOf(mediaType), digest, size })),
    annotations: {
      'org.opencontainers.image.created': snapshot.createdAt,
      [`${BASE_ANNOTATION}.name`]: source?.name,
      [`${BASE_ANNOTATION}.digest`]: source?.digest,
      [SNAPSHOT_ANNOTATION]: markOf(snapshot.id),
    },
  };
  return { manifest: Buffer.from(JSON.stringify(manifest)), config, layers };
}

/** Each once, although an image may have a layer twice. */
export const blobsOf = ({ layers, config }: Image): OutgoingBlob[] => [
  ...new Map([...layers, config].map((blob) => [blob.digest, blob])).values(),
];
