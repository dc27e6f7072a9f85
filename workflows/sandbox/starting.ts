// How a sandbox's workflow and its machines are started. API servers ask for both in the same words as workflows do.
import type { SearchAttributePair } from '@temporalio/common';
import type { StartRequest } from '../../domain/hosts/requests.ts';
import type { Labels } from '../../domain/labels.ts';
import { sandboxWorkflowId, SHARED_QUEUE } from '../../domain/names.ts';
import type { SandboxFacts, SandboxStatus } from '../../domain/sandbox.ts';
import { SEARCH_ATTRIBUTES } from '../../domain/search-attributes.ts';
import { sandboxLabels } from './details.ts';
import type { SandboxInput } from './messages.ts';

const FROM_FACTS = [
  'id',
  'teamId',
  'templateId',
  'unsecured',
  'idleSeconds',
  'ingress',
  'checkpoints',
  'recordOutput',
  'volumeMounts',
  'kernelArguments',
] as const;
type FromFacts = Pick<SandboxFacts, (typeof FROM_FACTS)[number]>;
type FromStatus = Pick<SandboxStatus, 'egress' | 'sealedParams'>;
export type StartOptions = Omit<StartRequest, keyof FromFacts | keyof FromStatus>;

export function startRequestOf(
  facts: SandboxFacts,
  { egress, sealedParams }: FromStatus,
  options: StartOptions,
): StartRequest {
  const fixed = Object.fromEntries(FROM_FACTS.map((name) => [name, facts[name]])) as FromFacts;
  return { ...fixed, egress, sealedParams, ...options };
}

/** What a new sandbox asks of its first host. Its API server asks the same, without waiting for the workflow. */
export const firstStart = ({ start }: SandboxInput): Omit<StartOptions, 'epoch' | 'snapshotId'> => ({
  purpose: 'start',
  sealedEnv: start?.sealedEnv,
  pooled: start?.pooled,
  boot: start?.boot,
});

/** What Temporal shows of a sandbox without a worker. */
export interface Visibility {
  memo: { facts: SandboxFacts; status: SandboxStatus };
  typedSearchAttributes: SearchAttributePair[];
}

export function visibilityOf({ facts, status, metadataHashes }: SandboxInput): Visibility {
  const { state, template, host, parent, startedAt, metadata } = SEARCH_ATTRIBUTES;
  const attributes: SearchAttributePair[] = [
    { key: state, value: status.state },
    { key: template, value: facts.templateId },
    { key: host, value: status.host },
    { key: startedAt, value: Date.parse(facts.startedAt) },
  ];
  if (facts.parent) attributes.push({ key: parent, value: facts.parent });
  if (metadataHashes.length > 0) attributes.push({ key: metadata, value: metadataHashes });
  return { memo: { facts, status }, typedSearchAttributes: attributes };
}

export interface SandboxStartOptions extends Visibility, Labels {
  workflowId: string;
  taskQueue: string;
  args: [SandboxInput];
  workflowIdReusePolicy: 'REJECT_DUPLICATE';
}

/** How a sandbox's workflow is started, by an API server or by the sandbox that it is forked from. */
export function startOptions(input: SandboxInput): SandboxStartOptions {
  return {
    ...visibilityOf(input),
    workflowId: sandboxWorkflowId(input.facts.id),
    taskQueue: SHARED_QUEUE,
    args: [{ ...input, indexed: true }],
    workflowIdReusePolicy: 'REJECT_DUPLICATE',
    ...sandboxLabels(input.facts),
  };
}
