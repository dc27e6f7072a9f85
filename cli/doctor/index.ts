import { lookup } from 'node:dns/promises';
import { asWritten, type LoadedSettings } from '../../config/settings/load.ts';
import type { Settings } from '../../config/settings/schema.ts';
import { requireHostCertificate } from '../../config/tls.ts';
import { AenvError } from '../../domain/errors.ts';
import { sharedSecret } from '../../fleet/cluster.ts';
import { formatTable, type OutputOptions, print, printJson, wantsJson } from '../client/output.ts';
import { domainFindings } from './domain.ts';
import { type Check, clauseOf, type Finding, ok, problem } from './finding.ts';
import { hostChecks } from './host.ts';
import {
  databaseFinding,
  isHomeInUse,
  type Listener,
  portFindings,
  storeFinding,
  temporalFinding,
} from './services.ts';
import { tlsFindings } from './tls.ts';
import { volumesFinding } from './volumes.ts';

export type Role = 'serve' | 'worker' | 'api';

export interface DoctorOptions extends OutputOptions {
  role: Role;
}

function listenersOf(settings: Settings, role: Role): Listener[] {
  const apiServer = { host: settings.bind, port: settings.port, variable: 'AENV_PORT' };
  const own = {
    api: [apiServer],
    worker: [{ host: settings.workerAddress ?? '0.0.0.0', port: settings.workerPort, variable: 'AENV_WORKER_PORT' }],
    serve: [
      apiServer,
      { host: '127.0.0.1', port: settings.temporalPort, variable: 'AENV_TEMPORAL_PORT' },
      { host: '127.0.0.1', port: settings.temporalUiPort, variable: 'AENV_TEMPORAL_UI_PORT' },
    ],
  }[role];
  return [...own, { host: settings.metricsBind, port: settings.metricsPort, variable: 'AENV_METRICS_PORT' }];
}

function checksOf(settings: Settings, role: Role): Record<string, Check> {
  const isHost = role !== 'api';
  const localTls = role === 'serve' && settings.localTls;
  const fleetChecks: Record<string, Check> = {
    temporal: temporalFinding,
    async secrets() {
      await sharedSecret(settings, 'cluster-secret');
      if (role === 'api') await sharedSecret(settings, 'api-key');
      return ok('They are set.');
    },
  };
  return {
    ...(isHost && hostChecks(settings)),
    ...(isHost && { volumes: () => volumesFinding(settings, role === 'worker') }),
    ports: async () =>
      isHost && (await isHomeInUse(settings.home))
        ? ok(`Not tried, since a server is running in ${settings.home}.`)
        : portFindings(listenersOf(settings, role)),
    tls() {
      if (isHost) requireHostCertificate(settings);
      return localTls ? ok('The server makes its own certificate.') : tlsFindings(settings, isHost);
    },
    ...(role !== 'worker' && { domain: () => domainFindings({ ...settings, localTls }, lookup) }),
    store: () => storeFinding(settings, role !== 'serve'),
    ...(role !== 'worker' && { database: () => databaseFinding(settings, role === 'api') }),
    ...(role !== 'serve' && fleetChecks),
  };
}

async function findingsOf(check: Check): Promise<Finding[]> {
  try {
    return [await check()].flat();
  } catch (error) {
    if (error instanceof AenvError) return [problem(error.message)];
    return [problem(`This could not be checked (${clauseOf(error)}); mend that, or try as root.`)];
  }
}

/** Says what stands in the way of a start, without starting or installing anything. Returns the exit status. */
export async function doctor({ settings, given }: LoadedSettings, options: DoctorOptions): Promise<number> {
  const results = Object.entries(checksOf(settings, options.role)).map(async ([check, run]) =>
    (await findingsOf(run)).map(({ status, text }) => ({ check, status, text: asWritten(text, given) })),
  );
  const findings = (await Promise.all(results)).flat();
  if (wantsJson(options)) printJson(findings);
  else
    formatTable(findings, {
      CHECK: (row) => row.check,
      STATUS: (row) => row.status,
      FINDING: (row) => row.text,
    }).forEach(print);
  return findings.some(({ status }) => status === 'problem') ? 1 : 0;
}
