import { z } from 'zod';
import { DurabilityReport } from '../../domain/durability.ts';
import { AenvError } from '../../domain/errors.ts';
import { Fallback } from '../../domain/template.ts';
import { type Api, poll } from './api.ts';
import { withProgress } from './progress.ts';

const Report = DurabilityReport.partial().extend({ state: z.string().optional(), fallback: Fallback.optional() });

/** `path` is that of a snapshot or a paused sandbox, and `name` is what `aenv snapshot retry` calls it. */
export function waitUntilDurable(api: Api, path: string, name: string): Promise<void> {
  return withProgress(`Storing ${name}`, () =>
    poll(async () => {
      const { durability, durabilityError, state, fallback } = await api.get(path, Report);
      if (fallback) throw new AenvError('failed', fallback.message);
      if (durability === 'failed') {
        const cause = durabilityError ? ` (${durabilityError.replace(/\.$/, '')})` : '';
        const remedy = `check the store, and run \`aenv snapshot retry ${name}\``;
        throw new AenvError('failed', `${name} is only on its node, since storing it failed${cause}; ${remedy}.`);
      }
      if (durability) return durability === 'durable';
      if (state === 'running')
        throw new AenvError('conflict', `Sandbox ${name} was resumed meanwhile; pause it again.`);
      throw new AenvError('unavailable', `The server cannot tell whether ${name} is durable; check the store.`);
    }),
  );
}
