// What Temporal UI shows of a sandbox.
import { setCurrentDetails, workflowInfo } from '@temporalio/workflow';
import { detailsOf, type Fields, type Labels, sizeField, summaryOf } from '../../domain/labels.ts';
import type { Sandbox, SandboxFacts, SandboxStatus } from '../../domain/sandbox.ts';
import { ttlCounts } from '../../domain/transitions.ts';

function factFields({ templateId, templateName, parent, resources, onTimeout }: SandboxFacts): Fields {
  // The template that a create makes of an image is called by its reference. No other name has a colon.
  const isImage = templateName?.includes(':');
  return {
    [isImage ? 'Image' : 'Template']: templateName,
    'Template id': templateId,
    'Fork of': parent,
    Size: sizeField(resources),
    'On timeout': onTimeout,
  };
}

const statusFields = ({ state, end, host, endAt, expiresAt, snapshot }: SandboxStatus): Fields => ({
  State: state,
  'End reason': end?.reason,
  Cause: end?.detail,
  Host: host,
  'Times out at': ttlCounts(state) ? endAt : undefined,
  'Expires at': state === 'paused' ? expiresAt : undefined,
  Snapshot: snapshot.id,
});

export const sandboxLabels = (facts: SandboxFacts): Labels => ({
  // A fork's is also a bar in its parent's timeline, which shows no markup.
  staticSummary: facts.parent ? `Fork ${facts.id}` : summaryOf('Sandbox of', facts.templateName ?? facts.templateId),
  staticDetails: detailsOf(factFields(facts), facts.metadata),
});

/** Adds nothing to the history: Temporal UI gets it by a query, also once the workflow has closed. */
export function showDetails({ facts, status }: Sandbox): void {
  // A run that continues another has no labels, so it shows the facts too.
  const isContinued = workflowInfo().continuedFromExecutionRunId !== undefined;
  const fields = statusFields(status);
  setCurrentDetails(isContinued ? detailsOf({ ...fields, ...factFields(facts) }, facts.metadata) : detailsOf(fields));
}
