import { z } from 'zod';
import { Vmm } from './machine.ts';
import { HostName, Id } from './names.ts';
import { Format } from './record.ts';

/** What a host writes to the store, so that front doors can find it without Temporal. */
export const HostRecord = z.object({ format: Format, name: HostName, url: z.url(), vmm: Vmm });
export type HostRecord = z.infer<typeof HostRecord>;

/** A host's answer about one sandbox that it runs. */
export const HostedSandbox = z.object({ id: Id, epoch: z.int() });
export type HostedSandbox = z.infer<typeof HostedSandbox>;

/** Headers between a front door and a host. None reaches a guest. */
export const HOST_HEADERS = {
  token: 'x-aenv-host-token',
  sandbox: 'x-aenv-sandbox',
  port: 'x-aenv-port',
  /** In an answer: the host does not run that sandbox, so the front door's route is out of date. */
  absent: 'x-aenv-absent',
} as const;

/** The body of a 502. The SDKs look for the words `was not found`. */
export const notRunningBody = (sandboxId: string): object => ({
  code: 502,
  sandboxId,
  message: 'The sandbox was not found',
});
