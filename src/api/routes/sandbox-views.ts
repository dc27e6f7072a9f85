import { ENVD_VERSION } from '../../domain/guest.ts';
import { isPrivate } from '../../domain/network.ts';
import { CLIENT_STATE, type Sandbox } from '../../domain/sandbox.ts';
import type { ClusterSecret } from '../../domain/secrets.ts';
import type { Reply } from '../../workflows/sandbox/messages.ts';

type Described = Pick<Reply, 'facts' | 'status'>;

const identity = ({ facts, status }: Described): object => ({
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
  connection(sandbox: Described): object {
    const { id, unsecured, ingress } = sandbox.facts;
    const envdAccessToken = unsecured ? undefined : this.#secret.accessToken(id);
    const trafficAccessToken = isPrivate(ingress) ? this.#secret.trafficToken(id) : undefined;
    return { ...identity(sandbox), domain: this.#domain, envdAccessToken, trafficAccessToken };
  }

  listed(sandbox: Sandbox): object {
    const { facts, status } = sandbox;
    return {
      ...identity(sandbox),
      state: CLIENT_STATE[status.state],
      startedAt: facts.startedAt,
      endAt: status.endAt,
      cpuCount: facts.resources.cpuCount,
      memoryMB: facts.resources.memoryMiB,
      diskSizeMB: facts.resources.diskMiB,
      metadata: facts.metadata,
      // A paused sandbox is kept until it is killed. Python's SDK needs both fields.
      pausedRetentionSeconds: null,
      expiresAt: null,
    };
  }

  detail(sandbox: Sandbox): object {
    const { facts, status } = sandbox;
    const { allowInternetAccess = null, ...egress } = status.egress ?? {};
    const autoResume = facts.autoResumeSeconds !== undefined;
    return {
      ...this.listed(sandbox),
      ...this.connection(sandbox),
      allowInternetAccess,
      network: { allowPublicTraffic: true, ...facts.ingress, ...egress },
      lifecycle: { onTimeout: facts.onTimeout === 'kill' ? 'kill' : 'pause', autoResume },
      ...(status.state === 'paused' && { pauseMode: status.keptMemory ? 'full' : 'filesystem' }),
    };
  }
}
