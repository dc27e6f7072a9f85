import { isHostName } from '../../domain/network.ts';

/** Reads the name that a client asks for from its first bytes. Undefined: more must come. Null: it names none. */
export type NameReader = (bytes: Buffer) => string | null | undefined;

const HANDSHAKE_RECORD = 22;
const CLIENT_HELLO = 1;
const SERVER_NAME_EXTENSION = 0;
const PROTOCOLS_EXTENSION = 16;

function asName(text: string): string | null {
  const name = text.toLowerCase().replace(/\.$/, '');
  return isHostName(name) ? name : null;
}

export const httpHost: NameReader = (bytes) => {
  const end = bytes.indexOf('\r\n\r\n');
  if (end < 0) return undefined;
  const hosts = [...bytes.toString('latin1', 0, end).matchAll(/\r\nhost:([^\r]*)/gi)];
  // With two, the server might read the other one.
  const host = hosts.length === 1 ? hosts[0]?.[1] : undefined;
  return host === undefined ? null : asName(host.trim().replace(/:\d+$/, ''));
};

/** The content of a ClientHello's extension. Throws a `RangeError` if a length points outside the message. */
function extensionOf(hello: Buffer, type: number): Buffer | undefined {
  // The version and the random bytes; then the session id, the ciphers and the compression methods.
  let at = 2 + 32;
  for (const width of [1, 2, 1]) at += width + hello.readUIntBE(at, width);
  for (at += 2; at < hello.length; at += 4 + hello.readUInt16BE(at + 2)) {
    if (hello.readUInt16BE(at) === type) return hello.subarray(at + 4, at + 4 + hello.readUInt16BE(at + 2));
  }
  return undefined;
}

/** Undefined: more must come. Null: there is no such extension, or no ClientHello. */
function readExtension<T>(bytes: Buffer, type: number, read: (content: Buffer) => T): T | null | undefined {
  // A ClientHello may be spread over several records.
  const pieces: Buffer[] = [];
  for (let at = 0; at < bytes.length;) {
    if (bytes[at] !== HANDSHAKE_RECORD) break;
    if (at + 5 > bytes.length) break;
    const end = at + 5 + bytes.readUInt16BE(at + 3);
    pieces.push(bytes.subarray(at + 5, end));
    at = end;
  }
  const message = Buffer.concat(pieces);
  if ((bytes[0] ?? HANDSHAKE_RECORD) !== HANDSHAKE_RECORD || (message[0] ?? CLIENT_HELLO) !== CLIENT_HELLO) return null;
  if (message.length < 4 || message.length < 4 + message.readUIntBE(1, 3)) return undefined;
  try {
    const content = extensionOf(message.subarray(4, 4 + message.readUIntBE(1, 3)), type);
    return content ? read(content) : null;
  } catch (error) {
    if (error instanceof RangeError) return null;
    throw error;
  }
}

export const tlsServerName: NameReader = (bytes) =>
  // The list's length, and the entry's type and length.
  readExtension(bytes, SERVER_NAME_EXTENSION, (list) => asName(list.toString('latin1', 5, 5 + list.readUInt16BE(3))));

/** The protocols that a whole ClientHello offers, such as `h2`. */
export const tlsProtocols = (bytes: Buffer): string[] =>
  readExtension(bytes, PROTOCOLS_EXTENSION, (list) => {
    const protocols: string[] = [];
    for (let at = 2; at < list.length; at += 1 + list.readUInt8(at)) {
      protocols.push(list.toString('latin1', at + 1, at + 1 + list.readUInt8(at)));
    }
    return protocols;
  }) ?? [];
