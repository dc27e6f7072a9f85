import type { X509Certificate } from 'node:crypto';
import { covers, hostOf, isLocalDomain, namesOf } from '../../config/domain-names.ts';
import { localDomain } from '../../config/local-tls.ts';
import type { Settings } from '../../config/settings/schema.ts';
import { readCertificates } from '../../config/tls-files.ts';
import { type Finding, ok, warning } from './finding.ts';

type DomainSettings = Pick<Settings, 'domain' | 'port' | 'tlsCert' | 'localTls'>;

/** Rejects if the name has no address. */
export type LookUp = (name: string) => Promise<unknown>;

function withoutDomain(certificate: X509Certificate | undefined): Finding {
  const [, wildcard] = /(?:^|, )DNS:\*\.([^,]+)/.exec(certificate?.subjectAltName ?? '') ?? [];
  return wildcard === undefined
    ? ok('None is set, so clients need E2B_API_URL and E2B_SANDBOX_URL.')
    : warning(`The certificate has *.${wildcard}, but sandboxes get names under localhost; set AENV_DOMAIN.`);
}

function coverage(certificate: X509Certificate, domain: string): Finding {
  const [host, { api, sandbox }] = [hostOf(domain), namesOf(domain)];
  const missing = [
    ...(covers(certificate, api) ? [] : [api]),
    ...(covers(certificate, sandbox) ? [] : [`<port>-<id>.${host}`]),
  ];
  if (missing.length === 0) return ok(`The certificate covers ${api} and <port>-<id>.${host}.`);
  const remedy = host.includes('.')
    ? `get one for *.${host}, or change AENV_DOMAIN`
    : 'clients refuse a wildcard under a single label, so give AENV_DOMAIN two';
  return warning(`The certificate does not cover ${missing.join(' or ')}; ${remedy}.`);
}

async function resolution(domain: string, lookUp: LookUp): Promise<Finding> {
  const host = hostOf(domain);
  const [api, sandbox] = await Promise.allSettled(Object.values(namesOf(domain)).map((name) => lookUp(name)));
  if (api?.status === 'fulfilled' && sandbox?.status === 'fulfilled') return ok(`Names under ${host} resolve here.`);
  const name = api?.status === 'rejected' ? `api.${host}` : `<port>-<id>.${host}`;
  return warning(`${name} does not resolve here; add a DNS record for *.${host}.`);
}

/** Only a proxy or a firewall's rule can make up for a difference, and neither can be seen from here. */
function portFindings(domain: string, port: number): Finding[] {
  const dialled = Number(/:(\d+)$/.exec(domain)?.[1] ?? 443);
  if (dialled === port) return [];
  return [
    ok(
      `Clients connect to port ${dialled}. Unless that leads to ${port}, set AENV_DOMAIN to ${hostOf(domain)}:${port}.`,
    ),
  ];
}

/** Whether clients can find the server by `E2B_DOMAIN`. None is a problem, since they can still be given its URL. */
export async function domainFindings(settings: DomainSettings, lookUp: LookUp): Promise<Finding[]> {
  const { port, tlsCert, localTls } = settings;
  const domain = localTls ? localDomain(settings) : settings.domain;
  // The check of TLS reports a file that cannot be read.
  const [certificate] = tlsCert ? await readCertificates('AENV_TLS_CERT', tlsCert).catch(() => []) : [];
  const findings = certificate?.ca
    ? [warning(`E2B's Python SDK refuses ${tlsCert}, which is a CA's certificate; make one with CA:FALSE.`)]
    : [];
  if (domain === undefined) return [...findings, withoutDomain(certificate)];
  if (certificate) findings.push(coverage(certificate, domain));
  else if (localTls) findings.push(ok(`Its own certificate covers *.${hostOf(domain)}.`));
  else if (!tlsCert)
    findings.push(ok(`E2B_DOMAIN works only through a proxy with a certificate for *.${hostOf(domain)}.`));
  if (!isLocalDomain(domain)) findings.push(await resolution(domain, lookUp));
  return [...findings, ...portFindings(domain, port)];
}
