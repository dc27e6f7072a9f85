import { X509Certificate } from 'node:crypto';
import { isIPv4 } from 'node:net';
import { z } from 'zod';
import type { Settings } from '../../config/settings/schema.ts';
import { isInClosedRange } from '../../domain/closed-ranges.ts';
import { AenvError } from '../../domain/errors.ts';
import { type EgressProxy, endpointOf, isHostName } from '../../domain/network.ts';
import { Addresses } from '../../util/addresses.ts';

/** RFC 1929 gives each length one byte. */
const MAX_LOGIN_BYTES = 255;
const MAX_CA_BYTES = 8192;

const isHost = (text: string): boolean => isIPv4(text) || isHostName(text);

function isAddress(text: string): boolean {
  const { host, port } = endpointOf(text);
  return isHost(host) && port >= 1 && port <= 65_535;
}

function isPem(text: string): boolean {
  try {
    return text.split(/(?<=-----END CERTIFICATE-----)/).every((block) => !block.trim() || new X509Certificate(block));
  } catch {
    return false;
  }
}

const textOf = (maxBytes: number): z.ZodString =>
  z.string().refine((text) => Buffer.byteLength(text) <= maxBytes, {
    error: `must be at most ${maxBytes} bytes`,
    abort: true,
  });

const TlsBody = z
  .strictObject({
    enabled: z.boolean(),
    serverName: z.string().refine(isHost, 'must be a name or an IPv4 address').nullish(),
    caCert: textOf(MAX_CA_BYTES)
      .refine((text) => text.trim() !== '' && isPem(text), 'must be PEM certificates')
      .nullish(),
  })
  .refine(
    ({ enabled, serverName, caCert }) => enabled || !(serverName ?? caCert),
    'must have no other field when enabled is false',
  );

export const ProxyBody = z
  .strictObject({
    address: z
      .string()
      .max(259, { abort: true })
      .refine(isAddress, 'must be host:port, with a name or an IPv4 address'),
    username: textOf(MAX_LOGIN_BYTES).nullish(),
    password: textOf(MAX_LOGIN_BYTES).nullish(),
    tls: TlsBody.nullish(),
  })
  .refine(({ username, password }) => Boolean(username) || !password, 'a password needs a username');

export const ProxyView = z.object({
  address: z.string(),
  username: z.string().optional(),
  tls: z.object({ enabled: z.literal(true), serverName: z.string().optional() }).optional(),
});

export const proxyView = ({ address, username, tls }: EgressProxy): z.infer<typeof ProxyView> => ({
  address,
  username,
  tls: tls && { enabled: true, serverName: tls.serverName },
});

/** Refuses one that no host would connect to. Each host judges again for each connection, since DNS may change. */
export async function proxyOf(
  { address, username, password, tls }: z.infer<typeof ProxyBody>,
  { dnsServers, allowedRanges }: Pick<Settings, 'dnsServers' | 'allowedRanges'>,
): Promise<EgressProxy> {
  const found = await new Addresses(dnsServers).of(endpointOf(address).host);
  // One message for both faults, so that it does not tell which internal names exist.
  if (found.every((candidate) => isInClosedRange(candidate, allowedRanges))) {
    throw new AenvError(
      'invalid',
      'network.egressProxy.address: must resolve to a public IPv4 address, or to one that the operator allows',
    );
  }
  return {
    address,
    username: username || undefined,
    password: password || undefined,
    tls: tls?.enabled ? { serverName: tls.serverName ?? undefined, caCert: tls.caCert ?? undefined } : undefined,
  };
}
