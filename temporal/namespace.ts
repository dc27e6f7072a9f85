import { setTimeout as sleep } from 'node:timers/promises';
import { type Client, Connection, NamespaceNotFoundError } from '@temporalio/client';
import Long from 'long';
import type { Logger } from 'pino';
import { AenvError, isKind } from '../domain/errors.ts';
import { SEARCH_ATTRIBUTES } from '../domain/search-attributes.ts';
import { GRPC_STATUS, grpcStatusOf, type TemporalEndpoint } from './connection.ts';
import { within } from './deadline.ts';
import { RETENTION_DAYS } from './tuning.ts';

const CALL_TIMEOUT_MS = 15_000;
/** Temporal's servers cache what they know of a namespace. */
const SPREAD_TIMEOUT_MS = 90_000;
const DAY_SECONDS = 24 * 3600;

export const RETENTION = { seconds: Long.fromNumber(RETENTION_DAYS * DAY_SECONDS) };

/** As Temporal's CLI spells each type, and its number in the API. */
export const ATTRIBUTE_TYPES = {
  KEYWORD: { name: 'Keyword', number: 2 },
  INT: { name: 'Int', number: 3 },
  KEYWORD_LIST: { name: 'KeywordList', number: 7 },
} as const;

type Attribute = (typeof SEARCH_ATTRIBUTES)[keyof typeof SEARCH_ATTRIBUTES];

function detailsOf(error: unknown): string {
  let cause = error;
  while (cause instanceof Error && cause.cause) cause = cause.cause;
  return cause instanceof Error ? cause.message.replace(/\.?\s*$/, '') : String(cause);
}

export async function retentionDays(client: Client, namespace = client.options.namespace): Promise<number> {
  const { config } = await within(client, CALL_TIMEOUT_MS, () =>
    client.workflowService.describeNamespace({ namespace }),
  );
  return Number(config?.workflowExecutionRetentionTtl?.seconds ?? 0) / DAY_SECONDS;
}

/** The retention in days, or undefined if there is no such namespace. */
async function retentionOf(client: Client, { address, namespace }: TemporalEndpoint): Promise<number | undefined> {
  try {
    return await retentionDays(client, namespace);
  } catch (cause) {
    if (grpcStatusOf(cause) === GRPC_STATUS.notFound) return undefined;
    const remedy = 'check TEMPORAL_ADDRESS, TEMPORAL_NAMESPACE, and the TLS and API key settings';
    throw new AenvError('unavailable', `Temporal at ${address} cannot be used (${detailsOf(cause)}); ${remedy}.`, {
      cause,
    });
  }
}

/** By trying a query, since a key that may run workflows is not always allowed to list the attributes. */
async function missingAttributes(client: Client): Promise<Attribute[]> {
  const missing: Attribute[] = [];
  for (const attribute of Object.values(SEARCH_ATTRIBUTES)) {
    try {
      await within(client, CALL_TIMEOUT_MS, () =>
        client.workflow.count(`WorkflowId = '' AND ${attribute.name} IS NULL`),
      );
    } catch (error) {
      const status = grpcStatusOf(error);
      const isUnknown = status === GRPC_STATUS.invalidArgument || status === GRPC_STATUS.notFound;
      if (!isUnknown && !(error instanceof NamespaceNotFoundError)) throw error;
      missing.push(attribute);
    }
  }
  return missing;
}

async function orAskAdministrator(what: string, command: string, call: Promise<unknown>): Promise<void> {
  try {
    await call;
  } catch (cause) {
    // Another process was first.
    if (grpcStatusOf(cause) === GRPC_STATUS.alreadyExists) return;
    const message = `Temporal did not let aenv register ${what} (${detailsOf(cause)}); ask an administrator to run: ${command}`;
    throw new AenvError(grpcStatusOf(cause) === GRPC_STATUS.notFound ? 'not-found' : 'failed', message, { cause });
  }
}

function addAttributes(client: Client, namespace: string, attributes: Attribute[]): Promise<void> {
  const { connection } = client;
  if (!(connection instanceof Connection)) throw new Error('this connection has no operator service');
  const flags = attributes.map(({ name, type }) => `--name ${name} --type ${ATTRIBUTE_TYPES[type].name}`);
  const searchAttributes = Object.fromEntries(attributes.map(({ name, type }) => [name, ATTRIBUTE_TYPES[type].number]));
  return orAskAdministrator(
    'its search attributes',
    `temporal operator search-attribute create --namespace ${namespace} ${flags.join(' ')}`,
    within(client, CALL_TIMEOUT_MS, () =>
      connection.operatorService.addSearchAttributes({ namespace, searchAttributes }),
    ),
  );
}

/** The id tells namespaces of one name in different clusters apart. */
export async function identifyNamespace(client: Client): Promise<{ id: string; name: string }> {
  const name = client.options.namespace;
  const { namespaceInfo } = await within(client, CALL_TIMEOUT_MS, () =>
    client.workflowService.describeNamespace({ namespace: name }),
  );
  return { id: namespaceInfo?.id ?? name, name };
}

/** Registers the namespace and the search attributes where they are missing, or says what an administrator must do. */
export async function prepareNamespace(client: Client, endpoint: TemporalEndpoint, logger: Logger): Promise<void> {
  const { namespace } = endpoint;
  const retention = await retentionOf(client, endpoint);
  const flags = `--namespace ${namespace} --retention ${RETENTION_DAYS}d`;
  if (retention === undefined) {
    await orAskAdministrator(
      `the namespace ${namespace}`,
      `temporal operator namespace create ${flags}`,
      within(client, CALL_TIMEOUT_MS, () =>
        client.workflowService.registerNamespace({ namespace, workflowExecutionRetentionPeriod: RETENTION }),
      ),
    );
  } else if (retention < RETENTION_DAYS) {
    const remedy = `temporal operator namespace update ${flags}`;
    logger.warn(`Temporal forgets an ended sandbox after ${retention} days; for longer, run: ${remedy}`);
  }

  // Processes that register at the same moment may undo each other's work, so each checks until all are there.
  const deadline = Date.now() + SPREAD_TIMEOUT_MS;
  for (let missing; (missing = await missingAttributes(client)).length > 0; await sleep(250)) {
    if (Date.now() > deadline)
      throw new AenvError('failed', `Temporal does not index ${missing[0]?.name} yet; try again.`);
    await addAttributes(client, namespace, missing).catch((error: unknown) => {
      if (!isKind(error, 'not-found')) throw error;
    });
  }
}
