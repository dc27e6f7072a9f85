import type { z } from 'zod';
import type { RegistryLogin } from '../../domain/builds/docker.ts';
import { parseImageReference } from '../../domain/images/reference.ts';
import { dockerLogin } from '../../host/images/docker-config.ts';
import { endpointOf } from '../../host/images/endpoint.ts';
import { messageOf } from '../../util/errors.ts';
import { note } from './output.ts';

/** With this user name, Azure's registries, which are the ones that issue identity tokens, take one as a password. */
const TOKEN_USER = '00000000-0000-0000-0000-000000000000';

/** What `docker login` has stored here for an image's registry. A public image needs none, so a failure only warns. */
export async function loginFor(
  image: string,
  env: NodeJS.ProcessEnv,
): Promise<z.infer<typeof RegistryLogin> | undefined> {
  const { host } = endpointOf(parseImageReference(image));
  const login = await dockerLogin(host, env).catch((error: unknown) => note(`Warning: ${messageOf(error)}`));
  if (!login) return undefined;
  return 'identityToken' in login ? { username: TOKEN_USER, password: login.identityToken } : login;
}

/** By registry. */
export async function loginsFor(images: string[]): Promise<object> {
  const registries = Map.groupBy(images, (image) => parseImageReference(image).registry);
  const logins = [];
  for (const [registry, [first = '']] of registries)
    logins.push([registry, await loginFor(first, process.env)] as const);
  return Object.fromEntries(logins);
}
