export { ArchiveSource } from './archive-source.ts';
export {
  CONVERSION_DISK_BYTES,
  CONVERTER_VERSION,
  convertLayer,
  createEmptyDisk,
  DEFAULT_LAYER_LIMITS,
  EMPTY_STACK,
  type ConvertOptions,
  type LayerLimits,
} from './convert.ts';
export { type Registries, RegistryClient } from './registry.ts';
export { MAX_DISK_MIB, resizeDisk, type ResizeOptions } from './resize.ts';
export type { Chunks, ImageSource } from './source.ts';
