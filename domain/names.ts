import { z } from 'zod';

/** Of a sandbox or a template. */
export const Id = z.string().regex(/^[a-z0-9]{20}$/);
export const isId = (text: string): boolean => Id.safeParse(text).success;

export const SnapshotId = z.string().regex(/^[a-z0-9][a-z0-9-]{0,99}$/);
export const HostName = z.string().regex(/^[a-z0-9][a-z0-9-]{0,62}$/);

/** The task queue of the API servers: every workflow, and the activities that need no host. */
export const SHARED_QUEUE = 'aenv';
/** The API servers' queue for deliveries, so that no receiver takes a slot or a place in the cache from a sandbox. */
export const WEBHOOK_QUEUE = 'aenv/webhooks';
/** Every host serves it, for look-ups in image registries, whose logins only hosts have. */
export const ANY_HOST_QUEUE = 'aenv/any-host';
/** The type of the failure with which an API server hands back an activity that belongs on that queue. */
export const NEEDS_HOST = 'needs-host';
const HOST_QUEUES = 'aenv/host/';
export const hostQueue = (host: string): string => HOST_QUEUES + host;
export const hostOfQueue = (queue: string): string | undefined =>
  queue.startsWith(HOST_QUEUES) ? queue.slice(HOST_QUEUES.length) : undefined;

export const SANDBOX_WORKFLOW = 'sandbox';
export const PERSIST_WORKFLOW = 'persistSnapshot';
export const DELIVERY_WORKFLOW = 'deliverEvent';
export const HOST_LOST_SIGNAL = 'hostLost';
export const REMOVE_HOST_SIGNAL = 'remove';
export const REGISTER_HOST_UPDATE = 'register';
/** The type of the failure with which a run that is waiting to continue as new rejects an update. */
export const RUN_IS_FULL = 'run-is-full';

export const sandboxWorkflowId = (id: string): string => `sandbox/${id}`;
export const hostWorkflowId = (host: string): string => `host/${host}`;
export const persistWorkflowId = (snapshotId: string): string => `snapshot/${snapshotId}`;
export const importWorkflowId = (id: string): string => `import/${id}`;
export const exportWorkflowId = (id: string): string => `export/${id}`;
export const buildWorkflowId = (buildId: string): string => `build/${buildId}`;
export const deliveryWorkflowId = (webhookId: string, eventId: string): string => `webhook/${webhookId}/${eventId}`;
