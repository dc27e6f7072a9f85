import { once } from 'node:events';
import { type AddressInfo, createServer, type Server, type Socket } from 'node:net';
import { isDeepStrictEqual } from 'node:util';
import pLimit from 'p-limit';
import type { Logger } from 'pino';
import { headersFor, type RuleHeaders } from '../../domain/header-rules.ts';
import type { Endpoint } from '../../domain/network.ts';
import { splice } from '../../fleet/relay/index.ts';
import { Dialer, type DialerOptions } from './dialer.ts';
import type { Interceptor } from './interceptor.ts';
import { allowsAddress, allowsName, diverts, isOpen, type Policy } from './policy.ts';
import { NAME_RELAY_PORTS, type RelayPorts } from './rules.ts';
import { isWithinShare, type Share } from './share.ts';
import type { Slot } from './slot.ts';
import { httpHost, type NameReader, tlsProtocols, tlsServerName } from './wanted-name.ts';

const MAX_GREETING_BYTES = 64 << 10;
/** Each read parses the greeting afresh, so a guest may not send it a byte at a time. */
const MAX_GREETING_READS = 128;
const MAX_CONNECTIONS = 16_384;
const CONNECTIONS: Share = { each: 512, crowdedAt: MAX_CONNECTIONS / 2, eachWhenCrowded: 8 };
/** Each takes a thread of `aenv-netns`. */
const MAX_LOOK_UPS = 8;
const NO_LOOK_UP = 'could not learn what a guest has dialled; header rules and proxies need nf_conntrack_netlink';

const { http: HTTP, https: HTTPS, other: OTHER } = NAME_RELAY_PORTS;

export interface NameRelayOptions extends DialerOptions {
  address: string;
  slotAt(address: string): Slot | undefined;
  interceptor?: Interceptor;
  logger: Logger;
}

export interface NameRelay {
  ports: RelayPorts['names'];
  close(): void;
}

/** What a guest wants of one connection. `address` is what it dialled, if that matters under its policy. */
interface Wanted {
  port: number;
  address?: string;
  name?: string;
  /** The bytes that gave the name. */
  greeting?: Buffer;
}

/**
 * Leaves the socket paused, with all that it has sent still to be read. There is no deadline, since clients open
 * connections ahead of their need, and a guest's share of them is bounded.
 */
function readName(guest: Socket, reader: NameReader): Promise<Pick<Wanted, 'name' | 'greeting'>> {
  return new Promise((resolve, reject) => {
    const chunks: Buffer[] = [];
    const giveUp = (): void => reject(new Error('the guest sent no whole greeting'));
    const read = (chunk: Buffer): void => {
      chunks.push(chunk);
      const greeting = Buffer.concat(chunks);
      const name = reader(greeting);
      if (name === undefined && greeting.length <= MAX_GREETING_BYTES && chunks.length <= MAX_GREETING_READS) return;
      guest.off('data', read).off('end', giveUp).off('close', giveUp).pause().unshift(greeting);
      resolve({ name: name ?? undefined, greeting });
    };
    if (guest.readable) guest.on('data', read).on('end', giveUp).on('close', giveUp);
    else giveUp();
  });
}

/** The relay waits for a name only where that can change the outcome, since some servers speak first. */
function needsName(policy: Policy, { port, address }: Wanted): boolean {
  if (port === HTTPS && policy.rules) return true;
  if ((port !== HTTP && port !== HTTPS) || policy.names.length === 0) return false;
  return policy.proxy !== undefined || address === undefined || !allowsAddress(policy, address);
}

const ruleFor = ({ rules }: Policy, { port, name }: Wanted): RuleHeaders | undefined =>
  rules && port === HTTPS && name !== undefined ? headersFor(rules, name) : undefined;

/**
 * The name or the address to connect to, or undefined if the policy allows neither. A name is looked up by the host or
 * the proxy, so claiming one reaches only that name's servers.
 */
function hostFor(policy: Policy, wanted: Wanted): string | undefined {
  const { name, address } = wanted;
  const byName = name !== undefined && allowsName(policy, name);
  const byAddress = address !== undefined && allowsAddress(policy, address);
  if (!byAddress) return byName ? name : undefined;
  // A look-up carries data, so a rule causes none that the guest could not make itself.
  if (ruleFor(policy, wanted)) return byName || policy.resolvesAnyName ? name : address;
  return byName && policy.proxy ? name : address;
}

/**
 * Carries the connections that the kernel alone cannot judge or send: those that a policy denies by address and may
 * allow by name, those that may have a header rule, and all that go through an egress proxy.
 */
export async function startNameRelay(options: NameRelayOptions): Promise<NameRelay> {
  const { interceptor, logger } = options;
  const dialer = await Dialer.open(options);
  const connections = new Set<Socket>();
  const inTurn = pLimit(MAX_LOOK_UPS);
  let hasWarned = false;

  async function lookUp(guest: Socket, slot: Slot, relayPort: number): Promise<Endpoint> {
    if (guest.destroyed) throw new Error('the guest has left');
    return slot.dialled(relayPort, guest.remotePort ?? 0).catch((error: unknown) => {
      // Once is enough for a kernel that cannot do it, and a guest must not fill the log.
      if (!hasWarned && !guest.destroyed) logger.warn({ err: error }, NO_LOOK_UP);
      hasWarned ||= !guest.destroyed;
      throw error;
    });
  }

  async function wantedBy(guest: Socket, slot: Slot, policy: Policy, relayPort: number): Promise<Wanted> {
    const dialled = diverts(policy) ? await inTurn(lookUp, guest, slot, relayPort) : undefined;
    const wanted = { port: dialled?.port ?? relayPort, address: dialled?.host };
    if (!needsName(policy, wanted)) return wanted;
    return { ...wanted, ...(await readName(guest, wanted.port === HTTPS ? tlsServerName : httpHost)) };
  }

  /** Throws if the connection is to be cut. */
  async function relay(guest: Socket, relayPort: number, cut: () => void): Promise<void> {
    const slot = options.slotAt(guest.remoteAddress ?? '');
    if (!slot?.policy || !isWithinShare(CONNECTIONS, slot.watchers.size, connections.size)) return cut();
    const closed = new AbortController();
    const { signal } = closed;
    let survives: (policy: Policy) => boolean = () => true;
    const review = (): void => {
      if (!slot.policy || !survives(slot.policy)) cut();
    };
    slot.watchers.add(review);
    connections.add(guest);
    guest.once('close', () => {
      slot.watchers.delete(review);
      connections.delete(guest);
      closed.abort();
    });

    const wanted = await wantedBy(guest, slot, slot.policy, relayPort);
    // It may have changed meanwhile.
    const policy = slot.policy as Policy | undefined;
    const host = policy && hostFor(policy, wanted);
    if (!policy || host === undefined) return cut();
    const { name, port, greeting } = wanted;
    const { proxy, teamId } = policy;
    const hasRule = ruleFor(policy, wanted) !== undefined;

    let address = wanted.address;
    const allowsHost = (now: Policy): boolean => isOpen(now) || (host === name && allowsName(now, name));
    const allows = (now: Policy): boolean => allowsHost(now) || (address !== undefined && allowsAddress(now, address));
    survives = (now) =>
      allows(now) && isDeepStrictEqual(now.proxy, proxy) && hasRule === (ruleFor(now, wanted) !== undefined);
    const admits = (candidate: string): boolean => {
      address = candidate;
      return slot.policy !== undefined && allows(slot.policy);
    };
    const dial = (): Promise<Socket> => {
      // Only a proxy that is handed a name hides the address from the policy.
      const handsName = proxy !== undefined && host === name && slot.policy !== undefined && allowsHost(slot.policy);
      if (handsName) address = undefined;
      return dialer.dial({ host, port, proxy, signal, admits: handsName ? undefined : admits });
    };

    if (!hasRule) return splice(guest, await dial());
    if (!interceptor || !name || !greeting || !teamId) return cut();
    const headers = (): RuleHeaders => (slot.policy && ruleFor(slot.policy, wanted)) ?? {};
    const protocols = tlsProtocols(greeting);
    await interceptor.serve({ guest, name, protocols, teamId, streams: slot.streams, headers, dial, signal });
  }

  async function listen(relayPort: number): Promise<Server> {
    const server = createServer({ allowHalfOpen: true, noDelay: true }, (guest) => {
      const cut = (): void => {
        if (!guest.destroyed) guest.resetAndDestroy();
      };
      guest.on('error', () => guest.destroy());
      relay(guest, relayPort, cut).catch((error: unknown) => {
        logger.debug({ err: error, slot: guest.remoteAddress }, "could not carry a guest's connection");
        cut();
      });
    });
    server.maxConnections = MAX_CONNECTIONS;
    await once(server.listen(0, options.address), 'listening');
    return server;
  }

  const servers = await Promise.all([listen(HTTP), listen(HTTPS), listen(OTHER)]);
  const portOf = (server: Server): number => (server.address() as AddressInfo).port;
  return {
    ports: { http: portOf(servers[0]), https: portOf(servers[1]), other: portOf(servers[2]) },
    close() {
      for (const server of servers) server.close();
      dialer.close();
      for (const connection of connections) connection.destroy();
    },
  };
}
