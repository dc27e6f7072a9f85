import {
  type Client,
  WorkflowExecutionAlreadyStartedError,
  type WorkflowExecutionDescription,
  type WorkflowHandle,
  WorkflowNotFoundError,
} from '@temporalio/client';
import { within } from './deadline.ts';

const TIMEOUT_MS = 10_000;

/** Undefined if Temporal knows no such workflow. */
export async function describeIfKnown(
  client: Client,
  workflowId: string,
  timeoutMs: number,
): Promise<WorkflowExecutionDescription | undefined> {
  try {
    return await within(client, timeoutMs, () => client.workflow.getHandle(workflowId).describe());
  } catch (error) {
    if (error instanceof WorkflowNotFoundError) return undefined;
    throw error;
  }
}

/** Whether a workflow exists and has not closed. Rejects if Temporal cannot say. */
export async function isWorkflowOpen(client: Client, workflowId: string): Promise<boolean> {
  const status = (await describeIfKnown(client, workflowId, TIMEOUT_MS))?.status.name;
  return status === 'RUNNING' || status === 'CONTINUED_AS_NEW' || status === 'PAUSED';
}

/** As `within`, for a start that may have been made before. */
export async function startUnlessStarted(
  client: Client,
  timeoutMs: number,
  start: () => Promise<unknown>,
): Promise<void> {
  try {
    await within(client, timeoutMs, start);
  } catch (error) {
    if (!(error instanceof WorkflowExecutionAlreadyStartedError)) throw error;
  }
}

export async function signalIfOpen(handle: WorkflowHandle, name: string, ...args: unknown[]): Promise<void> {
  try {
    await handle.signal(name, ...args);
  } catch (error) {
    if (!(error instanceof WorkflowNotFoundError)) throw error;
  }
}
