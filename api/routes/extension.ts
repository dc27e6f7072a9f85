import { z } from 'zod';
import { AenvError } from '../../domain/errors.ts';
import { ExtensionParams } from '../../domain/extension.ts';
import type { SandboxFacts, SandboxStatus } from '../../domain/sandbox.ts';
import { owns, type Team } from '../../domain/teams.ts';
import type { ResolvedTemplate } from '../../store/catalog.ts';
import { patchParamsUpdate } from '../../workflows/sandbox/messages.ts';
import { type Route, route } from '../http/route.ts';
import type { Services } from '../services.ts';

export const ExtraBootArgs = z
  .string()
  .regex(/^[\w./+= -]{0,1024}$/, 'must be at most 1,024 letters, digits, spaces and "_./+=-"');

export interface ExtensionFields {
  customExtensionParams?: ExtensionParams | null;
  extraBootArgs?: string | null;
}

/** What a create's body and its template say to the extension, and to the guest's kernel. */
export async function extensionOf(
  { fleet, secret, settings }: Services,
  team: Team,
  { customExtensionParams: given, extraBootArgs }: ExtensionFields,
  { template, build }: ResolvedTemplate,
): Promise<Pick<SandboxFacts, 'hasHooks' | 'kernelArguments'> & Pick<SandboxStatus, 'sealedParams'>> {
  const hasHooks = (await fleet.live()).some((host) => host.hasHooks) || undefined;
  const sealed = given && Object.keys(given).length > 0 ? secret.encrypt(given) : undefined;
  if (sealed !== undefined && !hasHooks) {
    throw new AenvError('invalid', 'customExtensionParams: no host has an extension; set AENV_CUSTOM_EXTENSION_URL');
  }
  // Those of another team's snapshot were for that team.
  const inherited = owns(team, template) ? build.sealedParams : undefined;
  const allowed = (extraBootArgs ?? '')
    .split(' ')
    .filter((word) => settings.allowedBootArguments.some((prefix) => word.startsWith(prefix)));
  return {
    hasHooks,
    kernelArguments: allowed.length > 0 ? allowed : undefined,
    sealedParams: given ? sealed : inherited,
  };
}

export function extensionRoutes({ sandboxes, secret }: Services): Route[] {
  const paramsOf = ({ sealedParams }: SandboxStatus): ExtensionParams =>
    sealedParams === undefined ? {} : secret.decrypt(sealedParams, ExtensionParams);

  return [
    route(
      'GET /sandboxes/{id}/custom-extension-params',
      { summary: "Get what the operator's extension is told of a sandbox", answer: ExtensionParams },
      async ({ params, caller }) => {
        const { status } = await sandboxes.get(params.id);
        if (caller.readOnly)
          throw new AenvError('forbidden', 'These may hold secrets, so a read-only key cannot see them.');
        return paramsOf(status);
      },
    ),

    route(
      'PATCH /sandboxes/{id}/custom-extension-params',
      {
        summary: 'Hand a patch to the extension, and keep what it answers',
        body: ExtensionParams,
        answer: ExtensionParams,
      },
      async ({ params, body, caller: { key } }) =>
        paramsOf(
          (await sandboxes.send(params.id, patchParamsUpdate, { sealedPatch: secret.encrypt(body), key })).status,
        ),
    ),
  ].flat();
}
