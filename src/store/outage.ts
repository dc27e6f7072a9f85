import { AenvError } from '../domain/errors.ts';

/** The `unavailable` error of a store, which long work waits out more patiently than a registry's. */
export class StoreOutage extends AenvError {
  constructor(message: string, options?: ErrorOptions) {
    super('unavailable', message, options);
  }
}
