import { z } from 'zod';
import { attachedDrives, DriveImage } from '../drives.ts';
import { ContainerSettings, isSmallEnough } from '../images/settings.ts';
import { BuildSecrets, FilesHash, FilesOrigin, MAX_MOUNTS, Mount } from './mounts.ts';

export const MAX_EXCLUDES = 100;

/**
 * A Dockerfile or a pull, as the CLI sends it. The CLI has expanded every variable, so all values are literal. Each
 * stage starts with its image's `ENV`, `WORKDIR` and `USER`, and gets none of what E2B's builds add to an image.
 */

const Text = z.string().max(128 * 1024);
/** Text for the shell that sandboxes' commands get, or a program and its arguments, which need no shell. */
const Command = z.union([Text, z.array(Text).min(1)]);
const Variables = z.record(z.string(), Text);

/** What logs and errors call the step, such as `Dockerfile:7 RUN make`. It is no part of the step's cache key. */
const label = z.string().max(512);

export const RegistryLogin = z.strictObject({ username: z.string(), password: z.string() });

export const MAX_LOADED_IMAGES = 200;

export const LoadedImage = z.strictObject({
  /** With its digest, because the step is its own cache key. */
  image: z
    .string()
    .max(512)
    .regex(/@sha256:/, 'must have a digest'),
  login: RegistryLogin.optional(),
  /** Its name in the archive. */
  tag: z.string().max(512),
});
export type LoadedImage = z.infer<typeof LoadedImage>;

export const DockerStep = z.discriminatedUnion('type', [
  /** Both are variables of this command alone. An `ENV` of the same name wins over `buildArgs`, and loses to `overrides`. */
  z.strictObject({
    type: z.literal('RUN'),
    label,
    argv: z.array(Text).min(1),
    buildArgs: Variables.default({}),
    overrides: Variables.optional(),
    mounts: z.array(Mount).min(1).max(MAX_MOUNTS).optional(),
    /** The command has only a loopback interface. */
    network: z.literal('none').optional(),
  }),
  z.strictObject({ type: z.literal('ENV'), label, variables: Variables }),
  /** Relative to the one before, and made if missing. */
  z.strictObject({ type: z.literal('WORKDIR'), label, path: Text }),
  z.strictObject({ type: z.literal('USER'), label, user: Text }),
  /**
   * Docker's rules: a folder's content is copied, and a file goes into `dest` if that ends in `/` or is a folder.
   * `sources` are paths in the upload (`.` is all of it), or paths or patterns in an earlier stage.
   */
  z.strictObject({
    type: z.literal('COPY'),
    label,
    from: FilesOrigin,
    sources: z.array(Text).min(1),
    dest: Text,
    /** `user[:group]`. Without it an upload belongs to root, and a stage's files keep their owners. */
    owner: Text.optional(),
    mode: z.int().min(0).max(0o7777).optional(),
    /** Docker's `--parents` and `--exclude`, for a stage. An upload is already laid out and filtered. */
    parents: z.literal(true).optional(),
    exclude: z.array(z.string().max(4096)).max(MAX_EXCLUDES).optional(),
  }),
]);
export type DockerStep = z.infer<typeof DockerStep>;

/** The host pulls the images, and the command gets them on its standard input, as an archive for `docker load`. */
export const LoadStep = z.strictObject({
  type: z.literal('LOAD'),
  label,
  argv: z.array(Text).min(1),
  images: z.array(LoadedImage).min(1).max(MAX_LOADED_IMAGES),
});
export type LoadStep = z.infer<typeof LoadStep>;

/** A Dockerfile's instruction, or what a Compose stack adds. */
export const StageStep = z.discriminatedUnion('type', [...DockerStep.options, LoadStep]);
export type StageStep = z.infer<typeof StageStep>;

const StageSource = z.union([
  /** `scratch` is an empty disk. */
  z.strictObject({ image: z.string().max(512) }),
  /** An uploaded OCI layout or `docker save` archive. */
  z.strictObject({ archive: FilesHash }),
  /** Its disk and its settings, without its start command. Only for the first stage. */
  z.strictObject({ template: z.string().max(512) }),
  z.strictObject({ stage: z.int().min(0) }),
]);

export const BuildDrives = attachedDrives(
  z.union([DriveImage.extend({ login: RegistryLogin.optional() }), z.strictObject({ archive: FilesHash })]),
).describe("In place of the base template's drives, which it otherwise inherits");
export type BuildDrives = z.infer<typeof BuildDrives>;

/** The body of `POST /v2/templates/{id}/builds/{buildID}` when it has `stages`. The last stage is the template. */
export const DockerBuild = z.strictObject({
  stages: z
    .array(z.strictObject({ from: StageSource, login: RegistryLogin.optional(), steps: z.array(StageStep).max(500) }))
    .min(1)
    .max(64),
  attachedDrives: BuildDrives.optional(),
  /** Runs the image's systemd as PID 1, and with it the enabled services. */
  init: z.boolean().optional(),
  /** Left running in the template. */
  startCmd: Command.optional(),
  /** It is an image's own command, which nobody has asked for by name. So its failure is only a warning. */
  startMayFail: z.boolean().optional(),
  /** Retried until it succeeds. */
  readyCmd: Command.optional(),
  /** A port that must accept a connection, for images with no tool that could check it. */
  readyPort: z.int().min(1).max(65_535).optional(),
  /** What the Dockerfile changes of its image's. */
  settings: ContainerSettings.refine(isSmallEnough, 'must be at most 256 KiB').optional(),
  force: z.boolean().optional(),
  /** For the steps that mount them. */
  secrets: BuildSecrets.optional(),
});
export type DockerBuild = z.infer<typeof DockerBuild>;

/** The body of `POST /images/inspect`. */
export const InspectRequest = z.strictObject({ image: z.string().max(512), login: RegistryLogin.optional() });

/** Its answer: what the CLI needs in order to expand a Dockerfile's variables. */
export const InspectedImage = z.object({
  /** The reference with its digest, so that the build gets the image that was inspected. */
  image: z.string(),
  env: z.record(z.string(), z.string()),
  entrypoint: z.array(z.string()),
  cmd: z.array(z.string()),
  shell: z.array(z.string()).optional(),
  onBuild: z.array(z.string()).optional(),
});
export type InspectedImage = z.infer<typeof InspectedImage>;
