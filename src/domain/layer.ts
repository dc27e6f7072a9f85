import { z } from 'zod';

export const LayerId = z.uuid();
export type LayerId = z.infer<typeof LayerId>;

/** One sealed overlaybd layer. It never changes, and it means something only above the layers it was made on. */
export const Layer = z.object({
  id: LayerId,
  /** The size of the stored blob. With it, a host that has no file for the layer reads it on demand. */
  bytes: z.int().positive().optional(),
});
export type Layer = z.infer<typeof Layer>;
