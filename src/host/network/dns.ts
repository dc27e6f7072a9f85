import { createSocket } from 'node:dgram';
import { once } from 'node:events';
import { type AddressInfo, connect, createServer, isIPv6, type Socket } from 'node:net';

const ANSWER_TIMEOUT_MS = 2_000;
const IDLE_TIMEOUT_MS = 10_000;
const MAX_PENDING = 1_024;
const MAX_PENDING_PER_GUEST = 64;
const HEADER_BYTES = 12;

export interface Resolver {
  host: string;
  port: number;
}

export interface DnsRelay {
  ports: { udp: number; tcp: number };
  close(): void;
}

/** Parses a server as `dns.getServers()` spells it: an address, `address:port` or `[address]:port`. */
export function parseResolver(text: string): Resolver {
  const withPort = isIPv6(text) ? null : /^\[?(.+?)\]?:(\d+)$/.exec(text);
  return { host: withPort?.[1] ?? text, port: Number(withPort?.[2] ?? 53) };
}

async function ask(resolver: Resolver, query: Buffer): Promise<Buffer | undefined> {
  const socket = createSocket(isIPv6(resolver.host) ? 'udp6' : 'udp4').unref();
  const signal = AbortSignal.timeout(ANSWER_TIMEOUT_MS);
  try {
    socket.connect(resolver.port, resolver.host);
    await once(socket, 'connect', { signal });
    socket.send(query);
    return ((await once(socket, 'message', { signal })) as [Buffer])[0];
  } catch {
    return undefined;
  } finally {
    socket.close();
  }
}

/** SERVFAIL, which ends a look-up at once where silence would stall it. */
function serverFailure(query: Buffer): Buffer {
  const answer = Buffer.from(query);
  answer.writeUInt16BE((query.readUInt16BE(2) & 0x7900) | 0x8082, 2);
  return answer;
}

/**
 * Passes guests' DNS queries to the host's resolvers. Those are often on loopback or in a private range, which guests
 * cannot reach, and they differ between the hosts that a snapshot may run on.
 */
export async function startDnsRelay(address: string, resolvers: Resolver[]): Promise<DnsRelay> {
  const pending = new Map<string, number>();
  let pendingInAll = 0;
  let closed = false;
  const udp = createSocket('udp4');

  async function relay(query: Buffer, guest: AddressInfo): Promise<void> {
    const share = pending.get(guest.address) ?? 0;
    if (query.length < HEADER_BYTES || share >= MAX_PENDING_PER_GUEST || pendingInAll >= MAX_PENDING) return;
    pending.set(guest.address, share + 1);
    pendingInAll++;
    let answer: Buffer | undefined;
    for (const resolver of resolvers) answer ??= await ask(resolver, query);
    pendingInAll--;
    const left = (pending.get(guest.address) ?? 1) - 1;
    if (left > 0) pending.set(guest.address, left);
    else pending.delete(guest.address);
    // The guest may be gone by now, which is no error.
    if (!closed) udp.send(answer ?? serverFailure(query), guest.port, guest.address, () => undefined);
  }
  // Port 0 cannot be answered, and `send` throws on it.
  udp.on('message', (query, guest) => void (guest.port > 0 && relay(query, guest)));

  const connections = new Set<Socket>();
  const tcp = createServer((guest) => {
    const [resolver] = resolvers;
    if (!resolver) return void guest.destroy();
    const upstream = connect(resolver);
    const end = (): void => {
      connections.delete(guest);
      guest.destroy();
      upstream.destroy();
    };
    connections.add(guest);
    guest.setTimeout(IDLE_TIMEOUT_MS, end).on('error', end).on('close', end);
    guest.pipe(upstream.on('error', end)).pipe(guest);
  });
  tcp.maxConnections = MAX_PENDING;

  await Promise.all([once(udp.bind(0, address), 'listening'), once(tcp.listen(0, address), 'listening')]);
  return {
    ports: { udp: udp.address().port, tcp: (tcp.address() as AddressInfo).port },
    close() {
      if (closed) return;
      closed = true;
      udp.close();
      tcp.close();
      for (const connection of connections) connection.destroy();
    },
  };
}
