import { HostRecord } from '../domain/host.ts';
import { keys } from './keys.ts';
import type { ObjectStore } from './object-store.ts';
import { getRecord } from './records.ts';

export async function registerHost(store: ObjectStore, host: HostRecord): Promise<void> {
  await store.put(keys.host(host.name), JSON.stringify(host));
}

export async function registeredHosts(store: ObjectStore): Promise<HostRecord[]> {
  const found: string[] = [];
  for await (const key of store.list(keys.hosts)) found.push(key);
  const hosts = await Promise.all(found.map((key) => getRecord(store, key, HostRecord)));
  return hosts.filter((host) => host !== undefined);
}
