import { readdir, rm } from 'node:fs/promises';
import { LayerId } from '../../domain/layer.ts';
import { SnapshotId } from '../../domain/names.ts';
import type { InventoryItem, InventoryPage, InventoryRequest, References } from '../../fleet/gc/schemas.ts';
import { unlessMissing } from '../../util/errors.ts';
import type { Blocks } from '../layers/blocks.ts';
import type { Pool } from '../pools/pool.ts';
import type { Launcher } from '../sandboxes/launcher.ts';
import type { Ledger } from '../sandboxes/ledger.ts';
import type { LocalSnapshots } from './local.ts';
import type { Merger } from './merger.ts';

const PAGE = 5_000;

export interface HostInventoryOptions {
  layersDirectory: string;
  /** Where the block daemon links each layer file that an open export stands on. */
  linksDirectory: string;
  /** What set-up has made. */
  installedLayers: LayerId[];
  blocks: Blocks;
  snapshots: LocalSnapshots;
  merger: Merger;
  ledger: Ledger;
  launcher: Pick<Launcher, 'closeIdleImage'>;
  pool: Pick<Pool, 'forget'>;
}

const isLayerId = (name: string): boolean => LayerId.safeParse(name).success;

/** What takes space on this host, and what of it is in use. The collector decides what is garbage. */
export class HostInventory {
  readonly #options: HostInventoryOptions;

  constructor(options: HostInventoryOptions) {
    this.#options = options;
  }

  /** What must stay whether or not any name or workflow refers to it. */
  async pins(): Promise<References> {
    const { blocks, snapshots, merger, installedLayers, linksDirectory } = this.#options;
    // An export needs the store only for the layers of which it has no file.
    const exported = await blocks.layersInUse();
    const linked = new Set(await unlessMissing(readdir(linksDirectory)));
    const remote = exported.filter((id) => !linked.has(id));
    const machines = this.machineLayers();
    merger.prune((id) => machines.has(id) || snapshots.usage.isNamed(id));
    const busy = snapshots.usage.busy();
    return {
      layers: [
        ...new Set([...installedLayers, ...remote, ...machines, ...merger.outputs(), ...busy.filter(isLayerId)]),
      ],
      snapshots: busy.filter((id) => !isLayerId(id)),
    };
  }

  async page({ kind, after }: InventoryRequest): Promise<InventoryPage> {
    const { blocks, snapshots } = this.#options;
    const all =
      kind === 'layers'
        ? [...(await this.layerFiles()), ...(await blocks.cached()).keys()]
        : [...(await snapshots.ids()), ...(await blocks.list()).memories].filter(
            (id) => SnapshotId.safeParse(id).success,
          );
    const ids = [...new Set(all)].filter((id) => id > after).sort();
    const items = ids.slice(0, PAGE).map((id): InventoryItem => {
      const held = snapshots.usage.snapshots.get(id);
      return { id, layers: held?.durable === false ? held.layers.map((layer) => layer.id) : undefined };
    });
    return { items, after: ids.length > PAGE ? ids[PAGE - 1] : undefined };
  }

  /** Deletes what the collector has found to be garbage, but nothing that is in use here. Returns how much went. */
  async discard(garbage: References): Promise<number> {
    const { blocks, snapshots, merger, launcher, pool } = this.#options;
    const { usage } = snapshots;
    const unused = garbage.snapshots.filter((id) => !usage.isBusy(id));
    for (const id of unused) {
      pool.forget(id);
      await launcher.closeIdleImage(id);
      await snapshots.remove(id);
    }
    const machines = this.machineLayers();
    const layers = garbage.layers.filter(
      (id) => !(usage.isNamed(id) || usage.isBusy(id) || machines.has(id) || merger.offers(id)),
    );
    await Promise.all(layers.map((id) => rm(blocks.layerPath(id), { force: true })));
    await blocks.forget(layers);
    return unused.length + layers.length;
  }

  async layerFiles(): Promise<LayerId[]> {
    return (await readdir(this.#options.layersDirectory)).filter(isLayerId);
  }

  /** The layers that the next snapshots of running machines will name. */
  machineLayers(): Set<LayerId> {
    const chains = this.#options.ledger
      .all()
      .flatMap(({ machine }) => [
        machine?.disk,
        machine?.drives?.flat(),
        machine?.captured,
        machine?.restored?.layers,
        machine?.modules?.layers,
      ]);
    return new Set(chains.flatMap((chain) => chain?.map(({ id }) => id) ?? []));
  }
}
