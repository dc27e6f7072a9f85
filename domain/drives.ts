// Attached drives: disks beside the root disk, each made from an image.
import { z } from 'zod';

/** The guest names them `vdc` to `vdz`. */
export const MAX_DRIVES = 24;
const DRIVE_STEP_MIB = 1024;
/** The image with no files. */
export const EMPTY_IMAGE = 'scratch';

const MAX_DRIVE_MIB = 2 ** 20;
/** The agent's own folders are in `/dev`. */
export const SYSTEM_FOLDERS = ['/proc', '/sys', '/dev', '/run'];

/** A drive as a machine has it. `image` names its digest. */
export const Drive = z.object({
  id: z.string(),
  image: z.string(),
  readOnly: z.boolean(),
  mountPath: z.string(),
  subPath: z.string().optional(),
  diskMiB: z.int().positive(),
});
export type Drive = z.infer<typeof Drive>;

/** One that has yet to be made. Without `diskMiB`, its image decides its size. */
export const WantedDrive = Drive.omit({ image: true }).partial({ diskMiB: true });
export type WantedDrive = z.infer<typeof WantedDrive>;

export const namesIn = (path: string): string[] => path.split('/').filter((name) => name !== '' && name !== '.');

export const isWithin = (path: string, folder: string): boolean =>
  folder === '/' || path === folder || path.startsWith(`${folder}/`);

const Path = z
  .string()
  .max(512)
  .regex(/^[^\s,:\p{Cc}\p{Cs}]*$/u, 'must have no space, comma, colon or control character')
  .refine((path) => !namesIn(path).includes('..'), 'must not have ".."');

const MountPath = Path.regex(/^\//, 'must be absolute')
  .overwrite((path) => `/${namesIn(path).join('/')}`)
  .refine(
    (path) => path !== '/' && !SYSTEM_FOLDERS.some((folder) => isWithin(path, folder)),
    `must not be "/", nor in ${SYSTEM_FOLDERS.join(', ')}`,
  );

const SubPath = Path.regex(/^[^/]/, 'must be a relative path').overwrite((path) => namesIn(path).join('/'));

/** AgentENV's, without the `source`. It is strict, since a misspelt `subPath` would show the whole drive. */
const DriveFields = z.strictObject({
  driveID: z
    .string()
    .max(128)
    .regex(/^[^/\p{Cc}\p{Cs}]*[^/\s\p{Cc}\p{Cs}]$/u, 'must not be empty, end in a space, or have "/"'),
  readOnly: z.boolean().nullish().describe('True by default'),
  mountPath: MountPath.nullish().describe('By default /mnt/<driveID>'),
  subPath: SubPath.nullish().describe('A folder of the drive, to show in place of its root'),
  diskSizeMB: z.int().min(DRIVE_STEP_MIB).max(MAX_DRIVE_MIB).multipleOf(DRIVE_STEP_MIB).nullish(),
});
type DriveFields = z.infer<typeof DriveFields>;

export const wantedDrive = ({ driveID, readOnly, mountPath, subPath, diskSizeMB }: DriveFields): WantedDrive => ({
  id: driveID,
  readOnly: readOnly ?? true,
  mountPath: mountPath ?? `/mnt/${driveID}`,
  subPath: subPath || undefined,
  diskMiB: diskSizeMB ?? undefined,
});

function checkDrives(fields: DriveFields[], context: z.RefinementCtx): void {
  const drives = fields.slice(0, MAX_DRIVES).map(wantedDrive);
  for (const [index, { id, mountPath }] of drives.entries()) {
    const refuse = (field: string, message: string): void =>
      context.addIssue({ code: 'custom', path: [index, field], message });
    const earlier = drives.slice(0, index);
    if (earlier.some((other) => other.id === id)) refuse('driveID', 'must be unique');
    else if (earlier.some((other) => other.mountPath === mountPath)) refuse('mountPath', 'must be unique');
    if (!fields[index]?.mountPath && MountPath.safeParse(mountPath).data !== mountPath) {
      refuse('mountPath', "is needed, since this driveID cannot be a folder's name");
    }
  }
}

const driveWith = <Source extends z.ZodType>(source: Source) => DriveFields.extend({ source });

/** A request's `attachedDrives`. */
export const attachedDrives = <Source extends z.ZodType>(
  source: Source,
): z.ZodArray<ReturnType<typeof driveWith<Source>>> =>
  z.array(driveWith(source)).max(MAX_DRIVES).superRefine(checkDrives);

export const DriveImage = z.strictObject({ image: z.string().min(1).max(512) });

/** Those of a create, which brings no logins. */
export const CreateDrives = attachedDrives(DriveImage);
export type CreateDrives = z.infer<typeof CreateDrives>;

export const DriveView = z
  .object({
    driveID: z.string(),
    source: z.object({ image: z.string().describe('With its digest') }),
    readOnly: z.boolean(),
    mountPath: z.string(),
    subPath: z.string().optional(),
    diskSizeMB: z.int(),
  })
  .meta({ id: 'AttachedDrive' });

export const driveViews = (drives: Drive[] | undefined): z.infer<typeof DriveView>[] | undefined =>
  drives?.map(({ id, image, diskMiB, ...mount }) => ({
    driveID: id,
    source: { image },
    ...mount,
    diskSizeMB: diskMiB,
  }));
