import type { Client } from '@temporalio/client';
import type { Logger } from 'pino';
import type { Registry } from 'prom-client';
import { domainOf } from '../config/domain-names.ts';
import type { Settings } from '../config/settings/schema.ts';
import type { Tls } from '../config/tls.ts';
import type { Database } from '../db/database.ts';
import { LoadHistory } from '../db/load.ts';
import { Reservations } from '../db/reservations.ts';
import { SandboxIndex } from '../db/sandboxes.ts';
import { Stats } from '../db/stats.ts';
import type { ClusterSecret } from '../domain/secrets.ts';
import type { Caller } from '../domain/teams.ts';
import { DurableSnapshots } from '../fleet/durable-snapshots.ts';
import { Fallbacks } from '../fleet/fallbacks.ts';
import { StorageMeter } from '../fleet/gc/meter.ts';
import { Fleet } from '../fleet/index.ts';
import { Indexer } from '../fleet/indexer.ts';
import { Placement } from '../fleet/placement.ts';
import { HostRegistry } from '../fleet/registry.ts';
import { VolumeHosts } from '../fleet/volume-hosts.ts';
import { Catalog } from '../store/catalog.ts';
import type { ObjectStore } from '../store/object-store.ts';
import { SandboxRecords } from '../store/sandbox-records.ts';
import { TeamSecrets } from '../store/team-secrets.ts';
import { VolumeRecords } from '../store/volumes.ts';
import { Webhooks } from '../store/webhooks.ts';
import { ExportService } from './exports/service.ts';
import { AuditLog } from './http/audit.ts';
import { Keyring } from './http/keyring.ts';
import { Locator } from './proxy/locator.ts';
import { RouteCache } from './proxy/route-cache.ts';
import { Signers } from './proxy/signers.ts';
import { SandboxViews } from './routes/sandbox-views.ts';
import { HeadStart } from './sandboxes/head-start.ts';
import { Sandboxes } from './sandboxes/index.ts';
import { SandboxQuotas } from './sandboxes/quotas.ts';
import { Timeline } from './sandboxes/timeline.ts';
import { TeamStorage } from './storage.ts';
import { BuildService } from './templates/builds.ts';
import { ImageTemplates } from './templates/images.ts';
import { TemplateStarts } from './templates/starts.ts';
import { TeamCatalog } from './templates/team-catalog.ts';
import { Volumes } from './volumes/index.ts';
import { VolumeMeter } from './volumes/meter.ts';
import { AddressPolicy, servicesOf } from './webhooks/addresses.ts';

export interface ServiceOptions {
  settings: Settings;
  client: Client;
  store: ObjectStore;
  database: Database;
  secret: ClusterSecret;
  /** The root key. */
  apiKey: string;
  tls: Tls;
  metrics: Registry;
  logger: Logger;
}

/** What routes are built from. */
export interface Services extends ServiceOptions {
  keyring: Keyring;
  secrets: TeamSecrets;
  catalog: Catalog;
  /** Routes find templates here, since it leaves out what the caller may not see. */
  catalogOf: (caller: Pick<Caller, 'team' | 'isRoot'>) => TeamCatalog;
  builds: BuildService;
  images: ImageTemplates;
  exports: ExportService;
  registry: HostRegistry;
  fleet: Fleet;
  durable: DurableSnapshots;
  placement: Placement;
  locator: Locator;
  sandboxes: Sandboxes;
  quotas: SandboxQuotas;
  index: SandboxIndex;
  indexer: Indexer;
  load: LoadHistory;
  stats: Stats;
  starts: TemplateStarts;
  storage: TeamStorage;
  volumes: Volumes;
  views: SandboxViews;
  audit: AuditLog;
  webhooks: Webhooks;
  webhookPolicy: AddressPolicy;
  timeline: Timeline;
}

export function createServices(options: ServiceOptions): Services {
  const { settings, client, store, database, secret, logger } = options;
  const keyring = new Keyring(options);
  const registry = new HostRegistry(store, database);
  const fleet = new Fleet(registry, secret, options);
  const durable = new DurableSnapshots(store, client);
  const routes = new RouteCache();
  const index = new SandboxIndex(database);
  const stats = new Stats(database, index);
  index.on('end', (...end) => stats.noteEnd(...end));
  const indexer = new Indexer({
    client,
    database,
    index,
    registry,
    recordKeepMs: settings.recordKeepSeconds * 1000,
    usageKeepMs: settings.usageKeepSeconds * 1000,
    logger,
  });
  const quotas = new SandboxQuotas({ reservations: new Reservations(database), indexer });
  const sandboxes = new Sandboxes({
    client,
    database,
    index,
    indexer,
    routes,
    quotas,
    keyring,
    headStart: new HeadStart(fleet),
  });
  const placement = new Placement(fleet, durable);
  const fallbacks = new Fallbacks({ fleet, durable, logger });
  const catalog = new Catalog(store, (template) => fallbacks.apply(template));
  const meter = new StorageMeter({ store, database, index, logger });
  const ofVolumes = { records: new VolumeRecords(store), hosts: new VolumeHosts(fleet), keyring, logger };
  const storage = new TeamStorage(meter, new VolumeMeter({ ...ofVolumes, objects: meter.objects }), logger);
  const builds = new BuildService({ client, store, secret, placement, keyring, storage });
  return {
    ...options,
    keyring,
    secrets: new TeamSecrets(store, secret),
    catalog,
    catalogOf: (caller) => new TeamCatalog(catalog, keyring, caller),
    builds,
    images: new ImageTemplates({ client, store, secret, builds }),
    exports: new ExportService({ client, store, secret, placement, storage }),
    registry,
    fleet,
    durable,
    placement,
    locator: new Locator({ fleet, routes, sandboxes, signers: new Signers({ routes, index, secret }) }),
    sandboxes,
    quotas,
    index,
    indexer,
    load: new LoadHistory(database, index),
    stats,
    starts: new TemplateStarts({ fleet, placement, durable, builds, secret, logger }),
    storage,
    volumes: new Volumes({ ...ofVolumes, storage, index }),
    timeline: new Timeline({
      sandboxes,
      index,
      fleet,
      records: new SandboxRecords(store),
      durable,
      retention: settings,
    }),
    views: new SandboxViews(secret, domainOf(settings)),
    audit: new AuditLog(options),
    webhooks: new Webhooks(store, secret),
    webhookPolicy: new AddressPolicy(settings.webhookAllowedRanges, () => servicesOf({ settings, client, fleet })),
  };
}
