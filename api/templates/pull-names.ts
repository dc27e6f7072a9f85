// Names a pull that was given no name, so that it replaces nothing but an earlier pull of the same source.
import { type BuildRecord, hasEnded } from '../../domain/builds/record.ts';
import { AenvError } from '../../domain/errors.ts';
import { derivedId } from '../../domain/ids.ts';
import type { PullNames } from '../../domain/images/pull-names.ts';
import { isSameSize } from '../../domain/machine.ts';
import { DEFAULT_TAG } from '../../domain/template.ts';
import { versionOf } from '../../store/catalog.ts';
import type { BuildService } from './builds.ts';
import type { TeamCatalog } from './team-catalog.ts';

export interface Stores {
  visible: TeamCatalog;
  builds: BuildService;
}

export type Pull = PullNames & Pick<BuildRecord, 'size'>;

/** A build that records no source, such as a Dockerfile's or an older release's, is another's. */
async function ownerOf(
  { visible, builds }: Stores,
  name: string,
  tag: string,
  source: string,
): Promise<'none' | 'same' | 'other'> {
  const template = await visible.find(name);
  const place = template ?? { id: visible.idOf(name), teamId: visible.teamId };
  // Nor does a pull hide another team's public template, or show its own image to other teams.
  if (visible.isReserved(name) || !visible.mayChange(place)) return 'other';
  const found = versionOf(template, tag);
  if (!found) return template && visible.isShared(template) ? 'other' : 'none';
  return (await builds.records.get(found.build.id))?.source === source ? 'same' : 'other';
}

/** Whether a template of that source and size exists under one of the names. */
export async function earlierPull({ visible }: Stores, { names, tag, source, size }: Pull): Promise<boolean> {
  const found = await Promise.all(names.map(async (name) => versionOf(await visible.findOwn(name), tag)));
  return found.some((each) => {
    if (each?.build.source !== source) return false;
    const { resources, maxSize } = each.build;
    const hasDisk = resources.diskMiB === (size.diskMiB ?? resources.diskMiB);
    return hasDisk && isSameSize(resources, size) && isSameSize(maxSize ?? resources, size.max ?? size);
  });
}

/** Keeps pulls of other sources off a tag until this build has ended. False if one of them was first. */
async function reserve(
  stores: Stores,
  { id, templateId, name }: BuildRecord,
  tag: string,
  source: string,
): Promise<boolean> {
  const { builds } = stores;
  const holder = await builds.records.claim(derivedId('tag', templateId, tag), id, async (other) => {
    const record = await builds.records.get(other);
    return record?.tags.includes(tag) === true && !hasEnded(await builds.settled(record));
  });
  if ((await builds.records.get(holder))?.source !== source) return false;
  // The last holder may have ended, and taken the tag, since the first look.
  return (await ownerOf(stores, name, tag, source)) !== 'other';
}

/** Requests the build under the first name whose `tag` is no other source's, with the default tag if that is not either. */
export async function requestPull(stores: Stores, { names, tag, source, size }: Pull): Promise<BuildRecord> {
  const { visible, builds } = stores;
  const owners = await Promise.all(names.map((name) => ownerOf(stores, name, tag, source)));
  const usable = ['same', 'none'].flatMap((owner) => names.filter((_, index) => owners[index] === owner));
  for (const wanted of usable) {
    const existing = await visible.findOwn(wanted);
    const [templateId, name] = [existing?.id ?? visible.idOf(wanted), existing?.name ?? visible.localName(wanted)];
    const alsoDefault = tag !== DEFAULT_TAG && (await ownerOf(stores, name, DEFAULT_TAG, source)) !== 'other';
    const record = await builds.request({
      teamId: visible.teamId,
      templateId,
      name,
      tags: alsoDefault ? [tag, DEFAULT_TAG] : [tag],
      size,
      source,
    });
    if (await reserve(stores, record, tag, source)) {
      if (!alsoDefault || (await reserve(stores, record, DEFAULT_TAG, source))) return record;
      await builds.records.update(record.id, { tags: [tag] });
      return { ...record, tags: [tag] };
    }
    await builds.fail(record.id, { kind: 'conflict', message: 'Another pull took the name.', interrupted: true });
    await builds.records.unlist(record);
  }
  throw new AenvError('conflict', `Other images have the tag ${tag} of ${names.join(', ')}; choose a name.`);
}
