import { AenvError } from '../domain/errors.ts';
import { FleetRecord } from '../domain/hosts/host.ts';
import { FORMAT, type Format } from '../domain/record.ts';
import type { ClusterSecret } from '../domain/secrets.ts';
import { keys } from './keys.ts';
import type { ObjectStore } from './object-store.ts';
import { getRecord, updateRecord } from './records.ts';

/** Makes the fleet's record at the first start, and refuses a process that has another fleet's secret. */
export async function joinFleet(store: ObjectStore, secret: ClusterSecret): Promise<void> {
  const secretCheck = secret.token('check', '').slice(0, 16);
  await updateRecord(store, keys.fleet, FleetRecord, (fleet) => {
    if (!fleet) return { format: FORMAT, secretCheck, hosts: [] };
    if (fleet.secretCheck === secretCheck) return undefined;
    throw new AenvError(
      'invalid',
      "This store belongs to another cluster secret; set AENV_CLUSTER_SECRET to the fleet's.",
    );
  });
}

/** Ties the store to the first Temporal namespace that it is used with, and refuses any other. */
export async function bindNamespace(store: ObjectStore, namespace: { id: string; name: string }): Promise<void> {
  await updateRecord(store, keys.fleet, FleetRecord, (fleet) => {
    if (!fleet?.namespace) return fleet && { ...fleet, namespace };
    if (fleet.namespace.id === namespace.id) return undefined;
    const remedy = `use that one, or give up its sandboxes by deleting "namespace" from the store's ${keys.fleet}`;
    throw new AenvError(
      'invalid',
      `This store belongs to another Temporal namespace or cluster (${fleet.namespace.name}); ${remedy}.`,
    );
  });
}

/** Call it before a record of that format is stored. From then on, a release that cannot read one refuses to start. */
export async function raiseFormat(store: ObjectStore, format: Format): Promise<void> {
  await updateRecord(store, keys.fleet, FleetRecord, (fleet) =>
    fleet && fleet.format < format ? { ...fleet, format } : undefined,
  );
}

export async function fleetRecord(store: ObjectStore): Promise<FleetRecord> {
  const fleet = await getRecord(store, keys.fleet, FleetRecord);
  // An empty store would tell every host that it is lost.
  if (!fleet) throw new AenvError('unavailable', `The store has lost ${keys.fleet}; restore it, or restart the hosts.`);
  return fleet;
}
