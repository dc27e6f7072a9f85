// The names that clients derive from `E2B_DOMAIN`.
import type { X509Certificate } from 'node:crypto';
import { ENVD_PORT } from '../domain/guest.ts';

/** Without a domain in the settings, it is one that only this machine can reach. */
export const domainOf = ({ domain, port }: { domain?: string; port: number }): string => domain ?? `localhost:${port}`;

/** Without its port. */
export const hostOf = (domain: string): string => domain.replace(/:\d+$/, '');

export const isLocalDomain = (domain: string): boolean => /(^|\.)localhost$/.test(hostOf(domain));

/** The API's name, and one that stands for every sandbox's. */
export const namesOf = (domain: string): { api: string; sandbox: string } => ({
  api: `api.${hostOf(domain)}`,
  sandbox: `${ENVD_PORT}-${'x'.repeat(20)}.${hostOf(domain)}`,
});

/** As strictly as the strictest client checks it. */
export const covers = (certificate: X509Certificate, name: string): boolean =>
  certificate.checkHost(name, { subject: 'never', partialWildcards: false }) !== undefined;

export const coversDomain = (certificate: X509Certificate, domain: string): boolean =>
  Object.values(namesOf(domain)).every((name) => covers(certificate, name));
