// AgentENV's custom extension: a service of the operator's that hosts tell of each machine's start and stop.
import { z } from 'zod';

/** They are in the sandbox's memo, which each change of state writes again. */
const MAX_PARAMS_BYTES = 16 * 1024;

const fits = (value: unknown): boolean => Buffer.byteLength(JSON.stringify(value)) <= MAX_PARAMS_BYTES;

const isObject = (value: unknown): value is Record<string, unknown> =>
  typeof value === 'object' && value !== null && !Array.isArray(value);

/** Any JSON object, with every key that it has. Only the extension reads it. */
export const ExtensionParams = z
  .unknown()
  .refine(isObject, { error: 'must be an object', abort: true })
  .refine(fits, `must be at most ${MAX_PARAMS_BYTES} bytes as JSON`)
  .meta({ type: 'object' }) as z.ZodType<Record<string, unknown>>;
export type ExtensionParams = z.infer<typeof ExtensionParams>;

export type StartHook = 'start-fresh' | 'start-resume';

export interface PatchRequest {
  id: string;
  teamId?: string;
  sealedPatch: string;
}
