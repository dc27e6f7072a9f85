import { z } from 'zod';

/** Where a sandbox may connect to, as its user wrote it. The API server has checked each entry. */
export const Egress = z.object({
  allowInternetAccess: z.boolean().optional(),
  allowOut: z.array(z.string()).optional(),
  denyOut: z.array(z.string()).optional(),
  dnsServers: z.array(z.string()).optional(),
  /** Encrypted `StoredRules`, whose headers may hold keys. */
  sealedRules: z.string().optional(),
  /** An encrypted `EgressProxy`. */
  sealedProxy: z.string().optional(),
});
export type Egress = z.infer<typeof Egress>;

/** The SOCKS5 proxy that carries all of a sandbox's outbound TCP. */
export const EgressProxy = z.object({
  /** `host:port`, with a name or an IPv4 address. */
  address: z.string(),
  username: z.string().optional(),
  password: z.string().optional(),
  /** Present if the connection to it uses TLS. */
  tls: z.object({ serverName: z.string().optional(), caCert: z.string().optional() }).optional(),
});
export type EgressProxy = z.infer<typeof EgressProxy>;

export interface Endpoint {
  host: string;
  port: number;
}

/** Splits `host:port`. */
export function endpointOf(text: string): Endpoint {
  const [, host = '', port] = /^(.*):(\d+)$/.exec(text) ?? [];
  return { host, port: Number(port) };
}

/** How requests reach a sandbox's ports. */
export const Ingress = z.object({
  /** False asks each request for the traffic token. */
  allowPublicTraffic: z.boolean().optional(),
  maskRequestHost: z.string().optional(),
  httpsPorts: z.array(z.int()).optional(),
});
export type Ingress = z.infer<typeof Ingress>;

export const TRAFFIC_TOKEN_HEADER = 'e2b-traffic-access-token';
export const ACCESS_TOKEN_HEADER = 'x-access-token';

export const isPrivate = (ingress: Ingress | undefined): boolean => ingress?.allowPublicTraffic === false;

export const maskedHost = (mask: string, port: number): string => mask.replaceAll('${PORT}', String(port));

/** The last label starts with a letter, so no address passes for a name. */
export const isHostName = (text: string): boolean =>
  text.length <= 253 && /^([\w-]{1,63}\.)*[a-z][\w-]{0,62}$/i.test(text);

/** A name, `*.name` or `*`. */
export const isNamePattern = (text: string): boolean => text === '*' || isHostName(text.replace(/^\*\./, ''));

/** A wildcard stands for any number of labels, but at least one. Both are in lower case. */
export const matchesName = (pattern: string, name: string): boolean =>
  pattern.startsWith('*') ? name.endsWith(pattern.slice(1)) : name === pattern;

/** `GET /sandboxes/{id}/ports`. */
export const OpenPorts = z.object({
  public: z.boolean().describe('False if a request needs the traffic access token'),
  ports: z.array(z.object({ port: z.int(), host: z.string().describe('The name that leads to it') })),
});
export type OpenPorts = z.infer<typeof OpenPorts>;
