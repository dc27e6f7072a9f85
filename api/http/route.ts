import { type ErrorRequestHandler, type Request, type RequestHandler, type Response, Router } from 'express';
import { z } from 'zod';
import type { Caller } from '../../domain/teams.ts';
import { isE2bRoute } from './e2b-routes.ts';
import { parse } from './errors.ts';
import { refuseNearMisses } from './near-misses.ts';

type Method = 'GET' | 'POST' | 'PUT' | 'PATCH' | 'DELETE';

/** Such as `POST /sandboxes/{id}/pause`. */
export type RouteName = `${Method} /${string}`;

type ParamsOf<Name extends string> = Name extends `${string}{${infer Param}}${infer Rest}`
  ? Param | ParamsOf<Rest>
  : never;

/** What a route takes and gives. Its requests are parsed by this, and the OpenAPI document is made of it. */
export interface Contract<Query = unknown, Headers = unknown, Body = unknown, Answer = unknown> {
  summary: string;
  /** It needs no API key. */
  open?: boolean;
  /** It takes the token of the volume `{id}` in place of an API key, and its errors have a `code` that is text. */
  volumeToken?: true;
  /** It needs the root key. With `fleet` any key will do while there are no teams. */
  admin?: true | 'fleet';
  /** Its calls go into the audit log: all, or those whose body passes a test. An `admin` route's changes always do. */
  audited?: true | ((body: NoInfer<Body>) => boolean);
  /** For path parameters that are not just any text. */
  params?: z.ZodObject;
  query?: z.ZodObject & z.ZodType<Query>;
  headers?: z.ZodObject & z.ZodType<Headers>;
  /** On a route that is not E2B's, each object inside it must be a `z.strictObject`. */
  body?: z.ZodType<Body>;
  /** The media type of a body that the handler reads itself. */
  streams?: string;
  /** Of several, the first holds unless the handler sets another. @default 200, or 204 with no `answer` */
  status?: number | number[];
  answer?: z.ZodType<Answer>;
  /** The media type of an `answer` that is text, and not JSON. */
  answerType?: string;
  /** The media type of an answer that the handler streams itself. */
  gives?: string;
  /** `X-Next-Token` names the next page. */
  paged?: boolean;
}

export interface Call<Param extends string = string, Query = unknown, Headers = unknown, Body = unknown> {
  params: Record<Param, string>;
  query: Query;
  headers: Headers;
  body: Body;
  /** An open route has none. */
  caller: Caller;
  req: Request;
  res: Response;
}

/** Runs a call's handler, and records the call before its answer is sent. */
export type Audit = <Answer>(call: Call, handle: () => Promise<Answer>) => Promise<Answer>;

export interface Route extends Omit<Contract, 'audited'> {
  method: Lowercase<Method>;
  path: string;
  /** It refuses a field that it does not know. */
  strict: boolean;
  /** `scope` is asked once the request has parsed, so a bad one says nothing of whose sandbox it names. */
  serve: (req: Request, res: Response, scope: () => Promise<Caller>, audit?: Audit) => Promise<void>;
}

export const statusesOf = ({ status, answer }: Pick<Contract, 'status' | 'answer'>): number[] =>
  [status ?? (answer ? 200 : 204)].flat();

const NO_FIELDS = z.object({});

const closed = (schema: z.ZodType): z.ZodType => (schema instanceof z.ZodObject ? schema.strict() : schema);

/** Parses a query or a body. */
function parseFields(schema: z.ZodType, given: unknown): unknown {
  const parsed = parse(schema, given);
  refuseNearMisses(given, parsed, schema instanceof z.ZodObject ? Object.keys(schema.shape) : []);
  return parsed;
}

/** Declares a route, under one name or several. `handle` gets the parsed request and returns the answer's body. */
export function route<Name extends RouteName, Query, Headers, Body, Answer = void>(
  names: Name | Name[],
  contract: Contract<Query, Headers, Body, Answer>,
  handle: (call: Call<ParamsOf<Name>, Query, Headers, Body>) => Promise<NoInfer<Answer>>,
): Route[] {
  const [status = 200] = statusesOf(contract);
  const { admin, audited } = contract;
  const isAudited = (body: Body): boolean => admin !== undefined || audited === true || audited?.(body) === true;
  const all: RouteName[] = Array.isArray(names) ? names : [names];
  return all.map((name) => {
    const [verb = '', path = ''] = name.split(' ');
    const method = verb.toLowerCase() as Route['method'];
    const strict = !isE2bRoute(name);
    const taken = (schema: z.ZodType = NO_FIELDS): z.ZodType => (strict ? closed(schema) : schema);
    const [query, body] = [taken(contract.query), taken(contract.body)];

    async function serve(req: Request, res: Response, scope: () => Promise<Caller>, audit?: Audit): Promise<void> {
      if (contract.params) parse(contract.params, req.params);
      const call = {
        params: req.params as Record<ParamsOf<Name>, string>,
        query: parseFields(query, req.query) as Query,
        headers: (contract.headers && parse(contract.headers, req.headers)) as Headers,
        body: parseFields(body, req.body) as Body,
        caller: await scope(),
        req,
        res: res.status(status),
      };
      const isRecorded = audit && method !== 'get' && isAudited(call.body);
      const answer = await (isRecorded ? audit(call, () => handle(call)) : handle(call));
      if (res.headersSent) return; // The handler has streamed its answer.
      if (!contract.answer) res.end();
      else if (contract.answerType) res.type(contract.answerType).send(answer);
      else res.json(answer);
    }

    return { ...contract, body: contract.body && body, method, path, strict, serve };
  });
}

/** Sorts `/sandboxes/metrics` before `/sandboxes/{id}`, which would also match it. */
const vagueness = ({ path }: Route): string => path.replace(/\/[^/]+/g, (part) => (part[1] === '{' ? '1' : '0'));

export type Handlers = (RequestHandler | ErrorRequestHandler)[];

export function routerOf(routes: Route[], handlerOf: (declared: Route) => Handlers): Router {
  const router = Router();
  for (const declared of routes.toSorted((a, b) => vagueness(a).localeCompare(vagueness(b)))) {
    router[declared.method](declared.path.replace(/\{(\w+)\}/g, ':$1'), handlerOf(declared));
  }
  return router;
}
