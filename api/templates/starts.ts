import { LRUCache } from 'lru-cache';
import type { Logger } from 'pino';
import { StartPlan } from '../../domain/builds/plan.ts';
import { restores } from '../../domain/compatibility.ts';
import { AenvError } from '../../domain/errors.ts';
import { type HostRecord, isLargeEnough } from '../../domain/hosts/host.ts';
import { type Features, lackOf } from '../../domain/hosts/placement.ts';
import { isSameSize, type Size, type Vmm } from '../../domain/machine.ts';
import type { SnapshotRef } from '../../domain/manifest.ts';
import type { ClusterSecret } from '../../domain/secrets.ts';
import type { Build } from '../../domain/template.ts';
import type { DurableSnapshots } from '../../fleet/durable-snapshots.ts';
import type { Fleet } from '../../fleet/index.ts';
import type { Placement, Reserve } from '../../fleet/placement.ts';
import type { ResolvedTemplate } from '../../store/catalog.ts';
import { failureOf } from '../../temporal/failures.ts';
import { shuffled } from '../../util/shuffled.ts';
import { SingleFlight } from '../../util/single-flight.ts';
import type { BuildService } from './builds.ts';

/** For so long after a boot has failed, it is tried again only for a create that no other host can take. */
const FAILURES = { max: 10_000, ttl: 600_000 };

export interface TemplateStartsOptions {
  fleet: Fleet;
  placement: Placement;
  durable: DurableSnapshots;
  builds: BuildService;
  secret: ClusterSecret;
  logger: Logger;
}

export interface Start {
  host: string;
  snapshot: SnapshotRef;
}

/** A snapshot of the template. Without `vmm`, any host is worth asking. */
interface Saved {
  snapshot: SnapshotRef;
  vmm?: Vmm;
}

const isSameClass = (a: Vmm, b: Vmm): boolean => restores(a, b) && restores(b, a);

const keyOf = ({ id }: Build, { cpuCount, memoryMiB }: Size, vmm: Vmm | undefined): string =>
  JSON.stringify([id, cpuCount, memoryMiB, vmm]);

/**
 * Chooses the host of a new sandbox, and the snapshot that it starts from. A template's memory is only a cache: for a
 * size or a class of host that has none, its disk is booted once, and its start command run again.
 */
export class TemplateStarts {
  readonly #options: TemplateStartsOptions;
  readonly #booting = new SingleFlight<SnapshotRef>();
  readonly #failed = new LRUCache<string, true>(FAILURES);

  constructor(options: TemplateStartsOptions) {
    this.#options = options;
  }

  async place(
    found: ResolvedTemplate,
    need: Features & { resources: Size },
    reserveFor: (snapshot: SnapshotRef) => Reserve,
  ): Promise<Start> {
    const { fleet, placement } = this.#options;
    const [{ build }, { resources }] = [found, need];
    const startFrom = async (snapshot: SnapshotRef): Promise<Start> => ({
      snapshot,
      host: await placement.require({ snapshot, ...need }, reserveFor(snapshot)),
    });
    // A user's snapshot never becomes a boot, since its memory is their data.
    if (build.sandboxId !== undefined) return startFrom(build.snapshot);

    const saved = await this.#savedAt(build, resources);
    const savedFor = (host: HostRecord): Saved | undefined => saved.find(({ vmm }) => restores(host.vmm, vmm));
    const live = await fleet.live();
    // So each class comes first as often as its share of the hosts.
    const hosts = shuffled(
      live.filter(
        (host) => !host.draining && !fleet.isSilent(host.name) && isLargeEnough(host, resources) && !lackOf(host, need),
      ),
    );
    const ready = [...new Set(hosts.flatMap((host) => savedFor(host) ?? []))];
    // Hosts of a class differ a little. All go by the first, so that they share one boot.
    const classOf = ({ vmm }: HostRecord): Vmm => live.find((host) => isSameClass(host.vmm, vmm))?.vmm ?? vmm;
    const classes = [...new Set(hosts.filter((host) => !savedFor(host)).map(classOf))];
    const untried = classes.filter((vmm) => !this.#failed.has(keyOf(build, resources, vmm)));
    const cold = ready.length + untried.length > 0 ? untried : classes;
    const bootIfRoom = async (vmm: Vmm): Promise<SnapshotRef | undefined> =>
      'host' in (await placement.choose({ resources, vmm })) ? this.#boot(found, resources, vmm) : undefined;

    // No create waits for a boot while another class has room.
    const [[first], [drawn]] = [ready, hosts];
    if (first && drawn && cold.includes(classOf(drawn))) bootIfRoom(classOf(drawn)).catch(() => undefined);
    for (const { snapshot } of cold.length + ready.length > 1 ? ready : []) {
      const placed = await placement.choose({ snapshot, ...need });
      if ('host' in placed && !(await reserveFor(snapshot)(placed.host))) return { snapshot, host: placed.host };
    }
    for (const vmm of cold) {
      const booted = await (first ? bootIfRoom(vmm).catch(() => undefined) : bootIfRoom(vmm));
      if (booted) return startFrom(booted);
    }

    // No host has room. Each way holds the create briefly, and then says why.
    const known = first ?? (cold.length > 0 ? undefined : saved[0]);
    if (known) return startFrom(known.snapshot);
    await placement.require({ resources });
    return startFrom(await this.#boot(found, resources, cold[0]));
  }

  async #savedAt({ snapshot, resources, boots = [] }: Build, size: Size): Promise<Saved[]> {
    const { durable, fleet } = this.#options;
    const vmmOf = async ({ id }: SnapshotRef): Promise<Vmm | undefined> =>
      (await durable.manifestOf(id).catch(() => undefined))?.memory?.vmm;
    const saved: Saved[] = [];
    // `base` is named before it is durable.
    if (isSameSize(resources, size))
      saved.push({ snapshot, vmm: (await vmmOf(snapshot)) ?? (await fleet.find(snapshot.host))?.vmm });
    for (const boot of boots.filter((each) => isSameSize(each.size, size))) {
      const vmm = await vmmOf(boot.snapshot);
      if (vmm) saved.push({ snapshot: boot.snapshot, vmm });
    }
    return saved;
  }

  /** It is a build with no steps. Identical builds share one run, and so do all API servers' boots. */
  #boot(
    { template, build }: ResolvedTemplate,
    { cpuCount, memoryMiB }: Size,
    vmm: Vmm | undefined,
  ): Promise<SnapshotRef> {
    const { builds, secret, logger } = this.#options;
    const [name, size] = [template.name ?? template.id, { cpuCount, memoryMiB }];
    const key = keyOf(build, size, vmm);
    return this.#booting.run(key, async () => {
      const record = await builds.request({
        teamId: template.teamId,
        templateId: template.id,
        name,
        tags: [],
        size,
        bootOf: build.id,
      });
      const stages = [{ from: { template: name, snapshot: build.snapshot, unflushed: false }, steps: [] }];
      const start = build.sealedStart === undefined ? {} : secret.decrypt(build.sealedStart, StartPlan);
      await builds
        .start(record, { stages, drives: build.resources.drives && 'inherited', start, force: false, boot: { vmm } })
        .catch((error: unknown) => builds.giveUp(record, error));
      try {
        return (await builds.finished(record.id)).snapshot;
      } catch (error) {
        const cause = failureOf(error);
        if (!(cause instanceof AenvError) || cause.kind === 'unavailable') throw cause;
        this.#failed.set(key, true);
        const message = `Template ${name} did not boot with ${cpuCount} CPUs and ${memoryMiB} MiB (build ${record.id}): ${cause.message}`;
        logger.warn(message);
        throw new AenvError(cause.kind, message, { cause });
      }
    });
  }
}
