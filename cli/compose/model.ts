// What aenv reads of `docker compose config`, in which variables, profiles and short forms are already resolved.
import { z } from 'zod';
import { AenvError } from '../../domain/errors.ts';
import { describeIssues } from '../../domain/record.ts';
import { parseJson } from '../../host/images/oci.ts';

const MAX_SERVICES = 100;

const Name = z.string().optional();
const list = <T extends z.ZodType>(item: T) => z.array(item).default([]);
const map = <T extends z.ZodType>(value: T) => z.record(z.string(), value).default({});
const Uses = list(z.object({ source: z.string() }));

const Build = z.object({
  context: z.string().default('.'),
  dockerfile: z.string().default('Dockerfile'),
  dockerfile_inline: Name,
  target: Name,
  no_cache: z.boolean().optional(),
  args: map(z.string().nullable()),
  additional_contexts: map(z.string()),
  platforms: list(z.string()),
  tags: list(z.string()),
  ssh: list(z.unknown()),
  secrets: Uses,
});
export type Build = z.infer<typeof Build>;

const Service = z.object({
  image: Name,
  build: Build.optional(),
  platform: Name,
  runtime: Name,
  network_mode: Name,
  ipc: Name,
  pid: Name,
  devices: list(z.unknown()),
  gpus: list(z.unknown()),
  post_start: list(z.unknown()),
  pre_stop: list(z.unknown()),
  deploy: z
    .object({
      resources: z.object({ reservations: z.object({ devices: list(z.unknown()) }).optional() }).optional(),
    })
    .optional(),
  external_links: list(z.string()),
  volumes_from: list(z.string()),
  volumes: list(z.object({ type: z.string(), source: Name })),
  ports: list(z.object({ published: Name })),
  networks: map(z.unknown()),
  secrets: Uses,
  configs: Uses,
});
export type Service = z.infer<typeof Service>;

/** A volume, a network, a secret or a config. */
const Resource = z.object({
  external: z.boolean().optional(),
  driver: Name,
  driver_opts: map(z.string()),
  file: Name,
});
export type Resource = z.infer<typeof Resource>;

const Model = z.object({
  name: z.string(),
  services: map(Service),
  volumes: map(Resource),
  networks: map(Resource),
  secrets: map(Resource),
  configs: map(Resource),
});
export type Model = z.infer<typeof Model>;

export function parseModel(json: string): Model {
  // Compose doubles each dollar sign, so that its output can be its input.
  const { data: model, error } = Model.safeParse(parseJson(json.split('$$').join('$')));
  if (error) throw new AenvError('failed', `Compose's account of the project is unexpected: ${describeIssues(error)}`);
  const count = Object.keys(model.services).length;
  if (count === 0) throw new AenvError('invalid', 'The project has no service to start; add one, or give --profile.');
  if (count > MAX_SERVICES) throw new AenvError('invalid', `A stack has at most ${MAX_SERVICES} services.`);
  return model;
}
