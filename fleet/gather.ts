import type { HostRecord } from '../domain/hosts/host.ts';
import type { SandboxStatus } from '../domain/sandbox.ts';
import { hostUnreachable } from './channel/index.ts';
import type { Fleet } from './index.ts';
import type { RpcMethod, RpcRequest, RpcResponse } from './rpc.ts';

type ListMethod = { [M in RpcMethod]: RpcResponse<M> extends unknown[] ? M : never }[RpcMethod];

/** The hosts that may hold a part of a sandbox's record, the one that ran it last at the end. */
export async function hostsOf(fleet: Fleet, { host, formerHosts = [] }: SandboxStatus): Promise<HostRecord[]> {
  const live = await fleet.live();
  return [host, ...formerHosts].reverse().flatMap((wanted) => live.find(({ name }) => name === wanted) ?? []);
}

/** Calls those hosts, and joins their lists. A silent host is left out, unless it is the one that is `needed`. */
export async function gather<M extends ListMethod>(
  fleet: Fleet,
  hosts: HostRecord[],
  method: M,
  request: RpcRequest<M>,
  needed?: string,
): Promise<RpcResponse<M>[number][]> {
  const answers = await fleet.callEach(hosts, (host) => fleet.channel.call(host, method, request));
  return answers.flatMap<RpcResponse<M>[number]>(({ host, answer }) => {
    if (!answer && host.name === needed) throw hostUnreachable(needed);
    return answer ?? [];
  });
}
