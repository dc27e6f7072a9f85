import { z } from 'zod';
import type { IndexedSandbox } from '../../db/sandboxes.ts';
import { DriveView, driveViews } from '../../domain/drives.ts';
import { DurabilityReport } from '../../domain/durability.ts';
import { unsealEgress } from '../../domain/egress.ts';
import { ENVD_VERSION } from '../../domain/guest.ts';
import { shownRules, StoredRules } from '../../domain/header-rules.ts';
import { Egress, Ingress, isPrivate } from '../../domain/network.ts';
import { CLIENT_STATE, EndReason, ListedState, resourcesOf, type Sandbox } from '../../domain/sandbox.ts';
import type { ClusterSecret } from '../../domain/secrets.ts';
import { type Caller, teamIdOf } from '../../domain/teams.ts';
import type { Reply } from '../../workflows/sandbox/messages.ts';
import type { Recorded } from '../sandboxes/timeline.ts';
import { ProxyView, proxyView } from './egress-proxy.ts';
import { MountView } from './volume-mounts.ts';

type Described = Pick<Reply, 'facts' | 'status'>;

const Identity = z.object({
  sandboxID: z.string(),
  templateID: z.string(),
  alias: z.string().optional().describe("The template's name"),
  clientID: z.string().describe('The node that runs it, or did last'),
  envdVersion: z.string(),
});

export const Connection = Identity.extend({
  domain: z.string(),
  envdAccessToken: z.string().optional(),
  trafficAccessToken: z.string().optional().describe('Present if allowPublicTraffic is false'),
}).meta({ id: 'Sandbox' });
export type Connection = z.infer<typeof Connection>;

export const Listed = Identity.extend({
  teamID: z.uuid(),
  state: ListedState,
  startedAt: z.iso.datetime(),
  endAt: z.iso.datetime(),
  cpuCount: z.int(),
  memoryMB: z.int(),
  diskSizeMB: z.int(),
  metadata: z.record(z.string(), z.string()),
  volumeMounts: z.array(MountView),
  lifecycle: z.object({ onTimeout: z.enum(['kill', 'pause']), autoResume: z.boolean() }),
  pausedRetentionSeconds: z.int().nullable(),
  expiresAt: z.iso.datetime().nullable().describe('When a paused sandbox is deleted'),
  envdUnresponsiveAtPause: z.boolean().optional(),
  endedAt: z.iso.datetime().optional(),
  endReason: EndReason.optional(),
  endDetail: z.string().optional(),
}).meta({ id: 'ListedSandbox' });
export type Listed = z.infer<typeof Listed>;

export const Detail = Listed.extend({
  ...Connection.shape,
  ...DurabilityReport.partial().shape,
  allowInternetAccess: z.boolean().nullable(),
  network: Ingress.extend({
    ...Egress.pick({ allowOut: true, denyOut: true, dnsServers: true }).shape,
    rules: StoredRules.optional().describe('A read-only key sees only the placeholders of their values'),
    egressProxy: ProxyView.optional(),
  }),
  maxCpuCount: z.int().optional(),
  maxMemoryMB: z.int().optional(),
  attachedDrives: z.array(DriveView).optional(),
  pauseMode: z.enum(['full', 'filesystem']).optional(),
}).meta({ id: 'SandboxDetail' });
export type Detail = z.infer<typeof Detail>;

export const Summary = Listed.extend({
  suspended: z.boolean().describe('It is listed as running, and its next request wakes it'),
  checkpoints: z.enum(['off', 'kept', 'expired']),
  recordsOutput: z.boolean(),
  attachedDrives: Detail.shape.attachedDrives,
  key: z.string().optional().describe('The name of the key that created or forked it'),
}).meta({ id: 'SandboxSummary' });

export const RunRecord = Listed.pick({
  sandboxID: true,
  templateID: true,
  alias: true,
  startedAt: true,
  cpuCount: true,
  memoryMB: true,
  diskSizeMB: true,
}).extend({
  domain: z.string(),
  stoppedAt: z.iso.datetime().optional(),
  retentionExpired: z.boolean().describe('Whether its steps, metrics and logs are gone'),
  eventsRetentionExpired: z.boolean(),
});

const timeOf = (endedAt = Infinity): string | undefined =>
  Number.isFinite(endedAt) ? new Date(endedAt).toISOString() : undefined;

const identity = ({ facts, status }: Described): z.infer<typeof Identity> => ({
  sandboxID: facts.id,
  templateID: facts.templateId,
  alias: facts.templateName,
  clientID: status.host,
  envdVersion: ENVD_VERSION,
});

/** A sandbox in the shapes that E2B's clients read. */
export class SandboxViews {
  readonly #secret: ClusterSecret;
  readonly #domain: string;

  constructor(secret: ClusterSecret, domain: string) {
    this.#secret = secret;
    this.#domain = domain;
  }

  /** Without `domain`, a client would send its token to E2B's own. */
  connection(sandbox: Described): Connection {
    const { id, unsecured, ingress } = sandbox.facts;
    const envdAccessToken = unsecured ? undefined : this.#secret.accessToken(id);
    const trafficAccessToken = isPrivate(ingress) ? this.#secret.trafficToken(id) : undefined;
    return { ...identity(sandbox), domain: this.#domain, envdAccessToken, trafficAccessToken };
  }

  listed(sandbox: IndexedSandbox): Listed {
    const { facts, status } = sandbox;
    const resources = resourcesOf(sandbox);
    const isPaused = CLIENT_STATE[status.state] === 'paused';
    const autoResume = facts.autoResumeSeconds !== undefined;
    return {
      ...identity(sandbox),
      teamID: teamIdOf(facts),
      state: status.state === 'ended' ? 'ended' : (CLIENT_STATE[status.state] ?? 'running'),
      startedAt: facts.startedAt,
      endAt: status.endAt,
      cpuCount: resources.cpuCount,
      memoryMB: resources.memoryMiB,
      diskSizeMB: resources.diskMiB,
      metadata: facts.metadata,
      volumeMounts: (facts.volumeMounts ?? []).map(({ name, path, readOnly }) => ({ name, path, readOnly })),
      lifecycle: { onTimeout: facts.onTimeout === 'kill' ? 'kill' : 'pause', autoResume },
      // Python's SDK needs both fields.
      pausedRetentionSeconds: status.retentionSeconds ?? null,
      expiresAt: isPaused ? (status.expiresAt ?? null) : null,
      envdUnresponsiveAtPause: isPaused ? status.unresponsive : undefined,
      endedAt: timeOf(sandbox.endedAt),
      endReason: status.end?.reason,
      endDetail: status.end?.detail,
    };
  }

  summary(sandbox: Recorded): z.infer<typeof Summary> {
    const { facts, status, hasCheckpoints } = sandbox;
    return {
      ...this.listed(sandbox),
      suspended: ['suspending', 'suspended', 'waking'].includes(status.state),
      checkpoints: hasCheckpoints ? 'kept' : facts.checkpoints ? 'expired' : 'off',
      recordsOutput: facts.recordOutput ?? false,
      attachedDrives: driveViews(facts.resources.drives),
      key: facts.key,
    };
  }

  run(sandbox: IndexedSandbox): Omit<z.infer<typeof RunRecord>, 'retentionExpired' | 'eventsRetentionExpired'> {
    const { sandboxID, templateID, alias, startedAt, cpuCount, memoryMB, diskSizeMB, endedAt } = this.listed(sandbox);
    return {
      sandboxID,
      templateID,
      alias,
      startedAt,
      cpuCount,
      memoryMB,
      diskSizeMB,
      domain: this.#domain,
      stoppedAt: endedAt,
    };
  }

  detail(sandbox: Sandbox, caller: Pick<Caller, 'readOnly'>): Detail {
    const { facts, status } = sandbox;
    const egress = unsealEgress(this.#secret, { egress: status.egress });
    const { allowInternetAccess = null, allowOut, denyOut, dnsServers, rules, proxy } = egress ?? {};
    return {
      ...this.listed(sandbox),
      ...this.connection(sandbox),
      maxCpuCount: facts.maxSize?.cpuCount,
      maxMemoryMB: facts.maxSize?.memoryMiB,
      attachedDrives: driveViews(facts.resources.drives),
      allowInternetAccess,
      network: {
        allowPublicTraffic: true,
        ...facts.ingress,
        allowOut,
        denyOut,
        dnsServers,
        rules: rules && shownRules(rules, caller),
        egressProxy: proxy && proxyView(proxy),
      },
      ...(status.state === 'paused' && { pauseMode: status.keptMemory ? 'full' : 'filesystem' }),
    };
  }
}
