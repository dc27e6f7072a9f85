import type { Client } from '@temporalio/client';
import type { Logger } from 'pino';
import type { ClusterSecret } from '../domain/secrets.ts';
import { Catalog } from '../store/catalog.ts';
import type { ObjectStore } from '../store/object-store.ts';
import { Hosts } from './hosts.ts';
import { Listing } from './listing.ts';
import { RecentChanges } from './recent-changes.ts';
import { SandboxViews } from './routes/sandbox-views.ts';
import { Sandboxes } from './sandboxes.ts';
import { BuildService } from './templates/builds.ts';
import { ImageTemplates } from './templates/images.ts';

export interface ServiceOptions {
  client: Client;
  store: ObjectStore;
  secret: ClusterSecret;
  /** What follows `<port>-<id>.` in a sandbox's host names. */
  domain: string;
  logger: Logger;
}

/** What routes are built from. */
export interface Services extends ServiceOptions {
  catalog: Catalog;
  builds: BuildService;
  images: ImageTemplates;
  hosts: Hosts;
  sandboxes: Sandboxes;
  listing: Listing;
  views: SandboxViews;
}

export function createServices(options: ServiceOptions): Services {
  const { client, store, secret, domain } = options;
  const hosts = new Hosts(store, secret);
  const recent = new RecentChanges();
  const sandboxes = new Sandboxes({ client, hosts, recent });
  const listing = new Listing({ client, sandboxes, recent });
  const catalog = new Catalog(store);
  const builds = new BuildService({ client, store, secret, hosts });
  return {
    ...options,
    catalog,
    builds,
    images: new ImageTemplates({ client, store, secret, catalog, hosts, builds }),
    hosts,
    sandboxes,
    listing,
    views: new SandboxViews(secret, domain),
  };
}
