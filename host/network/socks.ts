// The client's side of SOCKS5 (RFC 1928), with its login (RFC 1929).
import { on } from 'node:events';
import { isIPv4, type Socket } from 'node:net';
import type { EgressProxy, Endpoint } from '../../domain/network.ts';

const VERSION = 5;
const NO_LOGIN = 0;
const PASSWORD_LOGIN = 2;
const LOGIN_VERSION = 1;
const CONNECT = 1;
const SUCCEEDED = 0;
const ADDRESS_TYPE = { ipv4: 1, name: 3, ipv6: 4 };

const counted = (text: string): number[] => [Buffer.byteLength(text), ...Buffer.from(text)];

/** Leaves `socket` at the first byte that `target` sends. */
export async function openTunnel(
  socket: Socket,
  { username, password = '' }: EgressProxy,
  { host, port }: Endpoint,
  signal: AbortSignal,
): Promise<void> {
  const arrivals = on(socket, 'readable', { signal, close: ['end', 'close'] });
  const send = (...bytes: number[]): void => void socket.write(Buffer.from(bytes));
  async function receive(length: number): Promise<Buffer> {
    for (;;) {
      const bytes = socket.read(length) as Buffer | null;
      if (bytes?.length === length) return bytes;
      if (bytes || (await arrivals.next()).done) throw new Error('it closed the connection');
    }
  }

  try {
    const methods = username === undefined ? [NO_LOGIN] : [NO_LOGIN, PASSWORD_LOGIN];
    send(VERSION, methods.length, ...methods);
    const [version, method] = await receive(2);
    if (version !== VERSION) throw new Error('it does not speak SOCKS5');
    if (method === PASSWORD_LOGIN && username !== undefined) {
      send(LOGIN_VERSION, ...counted(username), ...counted(password));
      if ((await receive(2))[1] !== SUCCEEDED) throw new Error('it refused the login');
    } else if (method !== NO_LOGIN) {
      throw new Error('it wants a login of another kind');
    }

    const address = isIPv4(host)
      ? [ADDRESS_TYPE.ipv4, ...host.split('.').map(Number)]
      : [ADDRESS_TYPE.name, ...counted(host)];
    send(VERSION, CONNECT, 0, ...address, port >> 8, port & 255);
    const [, reply, , type] = await receive(4);
    if (reply !== SUCCEEDED) throw new Error(`it did not connect (SOCKS reply ${reply})`);
    // The address and the port that it connected from.
    const length = type === ADDRESS_TYPE.name ? (await receive(1)).readUInt8() : type === ADDRESS_TYPE.ipv6 ? 16 : 4;
    await receive(length + 2);
  } finally {
    await arrivals.return?.();
  }
}
