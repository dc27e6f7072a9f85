import type { Response } from 'express';
import { z } from 'zod';
import { SecretMetadata, SecretName, SecretValue, SecretView } from '../../domain/team-secrets.ts';
import { SecretLimitError } from '../../store/team-secrets.ts';
import { CodedError } from '../http/errors.ts';
import { type Route, route } from '../http/route.ts';
import type { Services } from '../services.ts';
import { withEveryKey } from './maps.ts';
import { paged, pageToken, Paging } from './paging.ts';
import { IdempotencyHeaders } from './sandbox-schemas.ts';

const UpdateBody = z.object({
  value: SecretValue,
  metadata: withEveryKey(SecretMetadata)
    .nullish()
    .transform((metadata) => metadata ?? undefined),
});
const CreateBody = UpdateBody.extend({
  name: SecretName,
  randomizedPlaceholder: z.boolean().nullish().describe('Rules name it by a random text, and not by its name'),
});

const GetQuery = z.object({ includePlaceholder: z.stringbool('must be true or false').default(true) });

/** A page goes on after the name that the last one ended with. */
const ListQuery = Paging.extend({
  nextToken: pageToken(/^[a-z0-9_-]{1,128}$/).optional(),
});

const shown = (secret: SecretView, withPlaceholder: boolean): SecretView =>
  withPlaceholder ? secret : { ...secret, placeholder: undefined };

async function answer<T>(res: Response, work: Promise<T>): Promise<T> {
  res.set('Cache-Control', 'no-store');
  try {
    return await work;
  } catch (error) {
    throw error instanceof SecretLimitError ? new CodedError(error.kind, 'secret_limit_reached', error.message) : error;
  }
}

export const secretRoutes = ({ secrets }: Services): Route[] =>
  [
    route(
      'POST /secrets',
      {
        summary: 'Store a secret for header rules',
        audited: true,
        headers: IdempotencyHeaders,
        body: CreateBody,
        status: 201,
        answer: SecretView,
      },
      async ({ body: { name, ...content }, headers, caller, res }) => {
        const randomizedPlaceholder = content.randomizedPlaceholder ?? false;
        const wanted = { ...content, randomizedPlaceholder, idempotencyKey: headers['idempotency-key'] };
        const secret = await answer(res, secrets.create(caller.team.id, name, wanted));
        if (secret.name === name && secret.randomizedPlaceholder === randomizedPlaceholder) return secret;
        throw new CodedError('conflict', 'idempotency_request_mismatch', 'That Idempotency-Key made another secret.');
      },
    ),

    route(
      'GET /secrets',
      { summary: 'List secrets by name, without values', query: ListQuery, answer: z.array(SecretView), paged: true },
      async ({ query: { limit, nextToken = '' }, caller, res }) => {
        const rest = (await answer(res, secrets.list(caller.team.id))).filter(({ name }) => name > nextToken);
        const page = rest.slice(0, limit).map((secret) => shown(secret, !caller.readOnly));
        return paged(res, page, rest.length > limit ? rest[limit - 1]?.name : undefined);
      },
    ),

    route(
      'GET /secrets/{secret}',
      { summary: 'Describe a secret, by its id or name', query: GetQuery, answer: SecretView },
      async ({ params, query, caller, res }) =>
        shown(
          await answer(res, secrets.get(caller.team.id, params.secret)),
          query.includePlaceholder && !caller.readOnly,
        ),
    ),

    route(
      'POST /secrets/{secret}',
      { summary: "Replace a secret's value", audited: true, body: UpdateBody, answer: SecretView },
      async ({ params, body, caller, res }) =>
        shown(await answer(res, secrets.update(caller.team.id, params.secret, body)), false),
    ),

    route('DELETE /secrets/{secret}', { summary: 'Delete a secret', audited: true }, ({ params, caller, res }) =>
      answer(res, secrets.delete(caller.team.id, params.secret)),
    ),
  ].flat();
