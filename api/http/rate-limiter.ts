import type { Response } from 'express';
import { AenvError } from '../../domain/errors.ts';
import type { Team } from '../../domain/teams.ts';

/** Holds each team to its requests a second, with a token bucket that takes one second's worth. */
export class RateLimiter {
  readonly #buckets = new Map<string, { tokens: number; at: number }>();

  admit({ id, name, quotas: { maxRequestsPerSecond: limit } }: Team, res: Pick<Response, 'set'>): void {
    if (limit === undefined) return;
    const at = performance.now();
    const last = this.#buckets.get(id);
    const held = last ? Math.min(limit, last.tokens + ((at - last.at) / 1000) * limit) : limit;
    const tokens = held >= 1 ? held - 1 : held;
    this.#buckets.set(id, { tokens, at });
    res.set({ 'RateLimit-Limit': limit, 'RateLimit-Remaining': Math.floor(tokens), 'RateLimit-Reset': 1 });
    if (held >= 1) return;
    throw new AenvError('exhausted', `Team ${name} is over its limit of ${limit} requests a second (max-requests).`);
  }
}
