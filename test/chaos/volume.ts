// One volume that many sandboxes mount. Each file in it is written once, by a guest or through the content API.
import { globSync } from 'node:fs';
import { join } from 'node:path';
import { Volume } from 'e2b';
import { textOf } from './contents.ts';
import { Violation } from './model.ts';

const NAME = 'shared';
const MOUNT_PATH = '/data';

export const VOLUME_MOUNTS = { [MOUNT_PATH]: NAME };

export const volumesDirOf = ({ folder }) => join(folder, 'volumes');

export async function startVolume({ rig, random }) {
  rig.volume = { sdk: await Volume.create(NAME, rig.sdkOptions(random)), written: [] };
}

/** Writes a new file one way, and reads an earlier one the other. */
export async function useVolume({ rig, checker, random }, sandbox) {
  const { sdk: volume, written } = rig.volume;
  const { files } = sandbox.sdk;
  const detail = await rig.get(`/sandboxes/${sandbox.id}`).catch(() => undefined);
  if (!detail?.volumeMounts.length) return;
  const [path, earlier, inGuest] = [`/w${rig.serial++}`, random.pick(written), random.pick([true, false])];
  const write = await checker.attempt(`volume-write ${sandbox.id} ${path}`, (options) =>
    inGuest ? files.write(MOUNT_PATH + path, textOf(path)) : volume.writeFile(path, textOf(path), options),
  );
  if (!write.error) written.push(path);
  const read =
    earlier &&
    (await checker.attempt(`volume-read ${sandbox.id} ${earlier}`, (options) =>
      inGuest ? volume.readFile(earlier, options) : files.read(MOUNT_PATH + earlier),
    ));
  const isMissing = /^(File|VolumePath)NotFoundError$/.test(read?.error?.name);
  if (isMissing || (read?.value !== undefined && read.value !== textOf(earlier))) {
    throw new Violation(`${earlier} in the volume is not what was written.`);
  }
  if (write.error || read?.error) await checker.settle(sandbox);
}

/** For when every sandbox has ended. */
export async function checkAndDeleteVolume({ rig, checker, random }) {
  const { sdk: volume, written } = rig.volume;
  const entries = await checker.until("The volume's list", () => volume.list('/', rig.sdkOptions(random)));
  const lost = written.find((path) => entries.find((entry) => entry.path === path)?.size !== textOf(path).length);
  if (lost) throw new Violation(`${lost} is lost from the volume.`);
  await checker.until("The volume's deletion", () =>
    Volume.destroy(volume.volumeId, rig.sdkOptions(random)).then(() => true),
  );
  await checker.until(
    "The end of the volume's files",
    () => globSync(join(volumesDirOf(rig), '**/w[0-9]*')).length === 0,
  );
}
