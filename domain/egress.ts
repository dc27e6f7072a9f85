import { StoredRules } from './header-rules.ts';
import { type Egress, EgressProxy } from './network.ts';
import type { ClusterSecret } from './secrets.ts';
import { type Owned, teamIdOf } from './teams.ts';

/** An `Egress` in clear. It is never stored, sent or logged. */
export interface UnsealedEgress extends Omit<Egress, 'sealedRules' | 'sealedProxy'> {
  rules?: StoredRules;
  proxy?: EgressProxy;
  /** Whose secrets the rules may use. */
  teamId?: string;
}

export function unsealEgress(secret: ClusterSecret, sandbox: Owned & { egress?: Egress }): UnsealedEgress | undefined {
  if (!sandbox.egress) return undefined;
  const { sealedRules, sealedProxy, ...lists } = sandbox.egress;
  return {
    ...lists,
    ...(sealedRules && { rules: secret.decrypt(sealedRules, StoredRules), teamId: teamIdOf(sandbox) }),
    ...(sealedProxy && { proxy: secret.decrypt(sealedProxy, EgressProxy) }),
  };
}
