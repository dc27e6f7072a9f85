import { z } from 'zod';

/** Of a sandbox or a template. */
export const Id = z.string().regex(/^[a-z0-9]{20}$/);
export const isId = (text: string): boolean => Id.safeParse(text).success;

export const SnapshotId = z.string().regex(/^[a-z0-9][a-z0-9-]{0,99}$/);
export const HostName = z.string().regex(/^[a-z0-9][a-z0-9-]{0,62}$/);

/** The task queue that every worker serves. */
export const SHARED_QUEUE = 'aenv';
export const hostQueue = (host: string): string => `aenv/host/${host}`;

export const sandboxWorkflowId = (id: string): string => `sandbox/${id}`;
export const persistWorkflowId = (snapshotId: string): string => `snapshot/${snapshotId}`;
export const buildWorkflowId = (buildId: string): string => `build/${buildId}`;
