import { createSocket, type Socket as UdpSocket } from 'node:dgram';
import { once } from 'node:events';
import { connect, isIPv4, type Socket } from 'node:net';
import { type ConnectionOptions, connect as connectTls, type TLSSocket } from 'node:tls';
import { type EgressProxy, type Endpoint, endpointOf } from '../../domain/network.ts';
import { Addresses } from '../../util/addresses.ts';
import { hasCode, messageOf } from '../../util/errors.ts';
import { openTunnel } from './socks.ts';

const CONNECT_TIMEOUT_MS = 15_000;
const PROBE_AFTER_MS = 60_000;

export interface DialerOptions {
  /** Connections leave from here, and the firewall holds this address to the limits of a guest. */
  sourceAddress: string;
  resolvers: string[];
  isClosed(address: string): boolean;
}

export interface Dial extends Endpoint {
  proxy?: EgressProxy;
  /** Is asked just before each address is tried. Without it, a proxy is handed the name. */
  admits?: (address: string) => boolean;
  /** Gives up the attempt. It has no hold on the connection that results. */
  signal: AbortSignal;
}

/** The kernel takes only an address of the host's for this option. Listing them all would grow with the machines' links. */
function isOwnAddress(probe: UdpSocket, address: string): boolean {
  try {
    probe.setMulticastInterface(address);
    return true;
  } catch (error) {
    return !hasCode(error, 'EADDRNOTAVAIL');
  }
}

/** Runs one stage of opening a connection, and ends the connection if that fails or takes too long. */
async function stage<T extends Socket>(
  socket: T,
  signal: AbortSignal,
  work: (signal: AbortSignal) => Promise<unknown>,
): Promise<T> {
  const timeout = AbortSignal.timeout(CONNECT_TIMEOUT_MS);
  try {
    await work(AbortSignal.any([signal, timeout]));
    return socket;
  } catch (error) {
    socket.destroy();
    throw timeout.aborted ? new Error('it did not answer in time') : error;
  }
}

/** Starts TLS on a connection, and verifies that it leads to `host`. */
export function secure(
  socket: Socket,
  { host, ...options }: ConnectionOptions & { host: string },
  signal: AbortSignal,
): Promise<TLSSocket> {
  const servername = isIPv4(host) ? undefined : host;
  const secured = connectTls({ ...options, socket, host, servername, minVersion: 'TLSv1.2', rejectUnauthorized: true });
  secured.on('error', () => secured.destroy());
  return stage(secured, signal, (signal) => once(secured, 'secureConnect', { signal }));
}

/** Connects on guests' behalf, and never to where they may not. A guest may read the messages of its errors. */
export class Dialer {
  readonly #options: DialerOptions;
  readonly #addresses: Addresses;
  readonly #probe: UdpSocket;

  private constructor(options: DialerOptions, probe: UdpSocket) {
    this.#options = options;
    this.#addresses = new Addresses(options.resolvers);
    this.#probe = probe;
  }

  static async open(options: DialerOptions): Promise<Dialer> {
    const probe = createSocket('udp4');
    await once(probe.bind(0, options.sourceAddress), 'listening');
    return new Dialer(options, probe);
  }

  /** With a proxy, only the proxy is ever connected to. */
  async dial({ host, port, proxy, admits, signal }: Dial): Promise<Socket> {
    if (proxy && !admits && !isIPv4(host)) return this.#tunnel(proxy, { host, port }, signal);
    let failure: unknown = new Error(`${host} has no address that the sandbox may reach.`);
    for (const address of await this.#addresses.of(host)) {
      signal.throwIfAborted();
      // The host's table refuses these too, but it may have been flushed since the guest asked.
      if (this.#options.isClosed(address) || isOwnAddress(this.#probe, address) || admits?.(address) === false)
        continue;
      try {
        const target = { host: address, port };
        return await (proxy ? this.#tunnel(proxy, target, signal) : this.#connect(target, signal));
      } catch (error) {
        failure = proxy ? error : new Error(`${host} takes no connection on port ${port}.`, { cause: error });
      }
    }
    throw failure;
  }

  close(): void {
    this.#probe.close();
    this.#addresses.cancel();
  }

  async #connect(target: Endpoint, signal: AbortSignal): Promise<Socket> {
    const socket = connect({
      ...target,
      localAddress: this.#options.sourceAddress,
      allowHalfOpen: true,
      noDelay: true,
    });
    socket.on('error', () => socket.destroy());
    await stage(socket, signal, (signal) => once(socket, 'connect', { signal }));
    return socket.setKeepAlive(true, PROBE_AFTER_MS);
  }

  async #tunnel(proxy: EgressProxy, target: Endpoint, signal: AbortSignal): Promise<Socket> {
    const { address, tls } = proxy;
    const server = endpointOf(address);
    let socket = await this.dial({ ...server, signal }).catch((cause: unknown) => {
      throw new Error('The egress proxy cannot be reached.', { cause });
    });
    try {
      if (tls) socket = await secure(socket, { host: tls.serverName ?? server.host, ca: tls.caCert }, signal);
      return await stage(socket, signal, (signal) => openTunnel(socket, proxy, target, signal));
    } catch (cause) {
      throw new Error(`The egress proxy failed: ${messageOf(cause)}.`, { cause });
    }
  }
}
