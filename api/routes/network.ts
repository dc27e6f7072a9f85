import { z } from 'zod';
import { ENVD_PORT } from '../../domain/guest.ts';
import { HeaderRules, storedRules } from '../../domain/header-rules.ts';
import { type Egress, type Ingress, isNamePattern, maskedHost } from '../../domain/network.ts';
import { setEgressUpdate } from '../../workflows/sandbox/messages.ts';
import { unsupported } from '../http/errors.ts';
import { type Route, route } from '../http/route.ts';
import type { Services } from '../services.ts';
import { ProxyBody, proxyOf } from './egress-proxy.ts';
import { withEveryKey } from './maps.ts';

/** The lists are in the sandbox's memo, which each change of state writes again. */
const MAX_LIST_BYTES = 16 * 1024;
const MAX_DNS_SERVERS = 10;
const MAX_HTTPS_PORTS = 128;

const isOneOf =
  (...schemas: z.ZodType[]) =>
  (text: string): boolean =>
    schemas.some((schema) => schema.safeParse(text).success);
const isIpv4 = isOneOf(z.ipv4(), z.cidrv4());
const isIpv6 = isOneOf(z.ipv6(), z.cidrv6());

const listOf = (accepts: (entry: string) => boolean, message: string): z.ZodType<string[]> =>
  z
    .array(z.string().refine(accepts, message))
    .refine((list) => JSON.stringify(list).length <= MAX_LIST_BYTES, `must be at most ${MAX_LIST_BYTES} bytes as JSON`);

// Python sends null for what is unset.
const EgressFields = z.looseObject({
  allowOut: listOf(
    (entry) => isIpv4(entry) || isNamePattern(entry),
    'must be an IPv4 address or range, a name, or *.name',
  ).nullish(),
  denyOut: listOf((entry) => isIpv4(entry) || isIpv6(entry), 'must be an address or a range, not a name').nullish(),
  dnsServers: z.array(z.ipv4('must be an IPv4 address')).max(MAX_DNS_SERVERS).nullish(),
  rules: withEveryKey(HeaderRules).nullish().describe('Headers that the host adds to HTTPS requests, by name'),
  egressProxy: ProxyBody.nullish().describe('A SOCKS5 proxy for all outbound TCP'),
});

export const NetworkBody = EgressFields.extend({
  allowPublicTraffic: z.boolean().nullish(),
  maskRequestHost: z
    .string()
    .max(255)
    .refine((mask) => /^([\w.-]+|\[[\da-f:.]+\])(:\d{1,5})?$/i.test(maskedHost(mask, 1)), 'must be a host or host:port')
    .nullish(),
  httpsPorts: z
    .array(
      z
        .int()
        .min(1)
        .max(65_535)
        .refine((port) => port !== ENVD_PORT, `must not be ${ENVD_PORT}, which serves commands and files`),
    )
    .max(MAX_HTTPS_PORTS)
    .nullish(),
});

const NetworkUpdateBody = EgressFields.extend({ allow_internet_access: z.boolean().nullish() });

export const isSet = (value: unknown): boolean =>
  value !== undefined && value !== null && (typeof value !== 'object' || Object.values(value).some(isSet));

/** Undefined if nothing is left. */
function withoutUnset<T extends object>(fields: { [Key in keyof T]: T[Key] | null }): T | undefined {
  const entries = Object.entries(fields).filter(([, value]) => value !== undefined && value !== null);
  return entries.length > 0 ? (Object.fromEntries(entries) as T) : undefined;
}

/** Any other field is refused: it may be a limit that a newer SDK believes to be in force. */
async function egressOf(
  services: Services,
  { allowOut, denyOut, dnsServers, rules, egressProxy, ...others }: z.infer<typeof EgressFields>,
  allowInternetAccess: boolean | null | undefined,
): Promise<Egress | undefined> {
  const { secret, settings } = services;
  const other = Object.keys(others).find((name) => isSet(others[name]));
  if (other !== undefined) throw unsupported(`network.${other.slice(0, 64)}`);
  const sealedRules = rules && Object.keys(rules).length > 0 ? secret.encrypt(storedRules(rules)) : undefined;
  const sealedProxy = egressProxy ? secret.encrypt(await proxyOf(egressProxy, settings)) : undefined;
  return withoutUnset<Egress>({ allowInternetAccess, allowOut, denyOut, dnsServers, sealedRules, sealedProxy });
}

/** What the body of a create says about the network. */
export async function networkOf(
  services: Services,
  network: z.infer<typeof NetworkBody> | null | undefined,
  allowInternetAccess: boolean | null | undefined,
): Promise<{ ingress?: Ingress; egress?: Egress }> {
  const { allowPublicTraffic, maskRequestHost, httpsPorts, ...outbound } = network ?? {};
  return {
    ingress: withoutUnset<Ingress>({ allowPublicTraffic, maskRequestHost, httpsPorts }),
    egress: await egressOf(services, outbound, allowInternetAccess),
  };
}

export const networkRoutes = (services: Services): Route[] =>
  route(
    'PUT /sandboxes/{id}/network',
    { summary: 'Replace the outbound policy; a field that is left out is cleared', body: NetworkUpdateBody },
    async ({ params, body: { allow_internet_access, ...outbound }, caller }) => {
      const egress = await egressOf(services, outbound, allow_internet_access);
      await services.sandboxes.send(params.id, setEgressUpdate, { egress, key: caller.key });
    },
  );
