import { Environment, type GuestConfig, type Manifest, sealedBuildEnvOf } from '../../domain/manifest.ts';
import type { ClusterSecret } from '../../domain/secrets.ts';
import { type Tokens, tokensOf } from '../../fleet/relay/access.ts';
import { TRUST_VARIABLES } from '../agent/trust.ts';
import type { EnvdSandbox } from '../envd/index.ts';
import type { PortSandbox } from '../ports/index.ts';
import type { Guest } from './launcher.ts';
import type { MachineRecord } from './ledger.ts';
import { Traffic } from './traffic.ts';

/** A sandbox that takes traffic here. */
export interface RunningSandbox extends EnvdSandbox, PortSandbox, Tokens, Pick<Guest, 'trusted'> {
  epoch: number;
  isBuild: boolean;
  idleSeconds?: number;
  vmmPid: number;
  /** What the block daemon calls its disk. */
  diskName: string;
  /** Where its agent listens. */
  address: string;
  traffic: Traffic;
}

const decrypt = (secret: ClusterSecret, sealed: string | undefined): Environment =>
  sealed === undefined ? {} : secret.decrypt(sealed, Environment);

export function withEnv(secret: ClusterSecret, manifest: Manifest, added: string | undefined): GuestConfig {
  const known = sealedBuildEnvOf(manifest);
  const config: GuestConfig = {
    ...manifest.guest,
    sealedBuildEnv: known ?? '',
    ...(known === undefined && { lacksBuildEnv: true }),
  };
  // Unsealing first fails the start, and not a later command, if the secret is wrong.
  const env = { ...decrypt(secret, config.sealedEnv), ...decrypt(secret, added) };
  return added === undefined ? config : { ...config, sealedEnv: secret.encrypt(env) };
}

/** What its commands see. */
export function envOf(secret: ClusterSecret, id: string, { templateId, egress, guest }: MachineRecord): Environment {
  const identity = { E2B_SANDBOX: 'true', E2B_SANDBOX_ID: id, E2B_TEMPLATE_ID: templateId };
  return {
    ...(egress?.sealedRules && TRUST_VARIABLES),
    ...guest.env,
    ...decrypt(secret, guest.sealedEnv),
    ...identity,
  };
}

export function runningSandbox(
  secret: ClusterSecret,
  record: MachineRecord,
  { id, isBuild, guest, gone, steps }: Pick<RunningSandbox, 'id' | 'isBuild' | 'gone' | 'steps'> & { guest: Guest },
): RunningSandbox {
  const { epoch, unsecured, ingress, idleSeconds, checkpoints, recordOutput, guest: config } = record;
  return {
    id,
    epoch,
    ...tokensOf(secret, { id, unsecured, ingress }),
    ingress,
    isBuild,
    idleSeconds,
    vmmPid: guest.machine.pid,
    diskName: guest.name,
    address: guest.slot.address,
    traffic: new Traffic(),
    steps,
    checkpoints,
    recordOutput,
    agent: guest.agent,
    trusted: guest.trusted,
    env: envOf(secret, id, record),
    user: config.user,
    workdir: config.workdir,
    gone,
  };
}
