import { STATUS_CODES } from 'node:http';
import { z } from 'zod';
import { VERSION } from '../../config/version.ts';
import { ErrorBody, VolumeErrorBody } from './errors.ts';
import { type Route, route, statusesOf } from './route.ts';

type JsonSchema = z.core.JSONSchema.JSONSchema;

const DESCRIPTION =
  "The control plane, which is a superset of what E2B's SDKs call. Commands, files and ports are addressed to a " +
  'sandbox, and are not described here. An option of E2B that is not supported gets a 400 with the error_code ' +
  '"unsupported".';

// OpenAPI has no keyword that closes a query.
const STRICT = 'A query parameter or a field of the body that is not listed here gets a 400.';
const TOLERANT =
  "A route of E2B's. An unknown query parameter or field is ignored, unless it looks like a misspelt or misplaced option.";

const NEXT_TOKEN = {
  'X-Next-Token': { description: 'The nextToken of the next page, while there is one.', schema: { type: 'string' } },
};

/** Converts schemas. Each one that has an `id` in its metadata becomes a component, which the others refer to. */
class Schemas {
  readonly components: Record<string, unknown> = {};

  convert(schema: z.ZodType): JsonSchema {
    // As input, an object allows further fields, which a later release may add to an answer.
    const text = JSON.stringify(z.toJSONSchema(z.array(schema), { io: 'input' }));
    const { items, $defs } = JSON.parse(text.replaceAll('"#/$defs/', '"#/components/schemas/')) as JsonSchema;
    Object.assign(this.components, $defs);
    return items as JsonSchema;
  }

  content(schema: z.ZodType, mediaType = 'application/json'): object {
    return { [mediaType]: { schema: this.convert(schema) } };
  }

  parameters(place: 'query' | 'header', fields: z.ZodObject | undefined): object[] {
    const { properties = {}, required = [] } = fields ? this.convert(fields) : {};
    return Object.entries(properties).map(([name, property]) => {
      const { description, ...schema } = property as JsonSchema;
      return { name, in: place, required: required.includes(name), description, schema };
    });
  }
}

/** Such as `postSandboxesByIdPause`. */
const operationIdOf = ({ method, path }: Route): string =>
  method + path.replaceAll('{', 'by/').replace(/\W+(\w?)/g, (_match, first: string) => first.toUpperCase());

function operationOf(declared: Route, schemas: Schemas): object {
  const { path, summary, open, params, query, headers, body, streams, answer, answerType, paged } = declared;
  const inPath = (path.match(/(?<=\{)\w+/g) ?? []).map((name) => {
    const schema = schemas.convert((params?.shape[name] as z.ZodType | undefined) ?? z.string());
    return { name, in: 'path', required: true, schema };
  });
  const { volumeToken, gives } = declared;
  const content = gives ? { [gives]: {} } : answer && schemas.content(answer, answerType);
  const success = { headers: paged ? NEXT_TOKEN : undefined, content };
  return {
    operationId: operationIdOf(declared),
    summary,
    description: declared.strict ? STRICT : TOLERANT,
    tags: path.match(/[a-z]{3,}/),
    security: open ? [] : volumeToken && [{ volumeToken: [] }],
    parameters: [...inPath, ...schemas.parameters('query', query), ...schemas.parameters('header', headers)],
    requestBody: streams
      ? { required: true, content: { [streams]: {} } }
      : body && { required: !body.safeParse({}).success, content: schemas.content(body) },
    responses: {
      ...Object.fromEntries(
        statusesOf(declared).map((status) => [status, { description: STATUS_CODES[status], ...success }]),
      ),
      default: { description: 'A failure', content: schemas.content(volumeToken ? VolumeErrorBody : ErrorBody) },
    },
  };
}

function documentOf(routes: Route[]): Record<string, unknown> {
  const schemas = new Schemas();
  const paths: Record<string, Record<string, object>> = {};
  for (const declared of routes) (paths[declared.path] ??= {})[declared.method] = operationOf(declared, schemas);
  return {
    openapi: '3.1.0',
    info: { title: 'aenv', version: VERSION, description: DESCRIPTION, license: { name: 'MIT', identifier: 'MIT' } },
    servers: [{ url: '/' }],
    security: [{ apiKey: [] }],
    paths,
    components: {
      securitySchemes: {
        apiKey: { type: 'apiKey', in: 'header', name: 'X-API-Key' },
        volumeToken: { type: 'http', scheme: 'bearer', description: 'The token from GET /volumes/{id}' },
      },
      schemas: schemas.components,
    },
  };
}

/** The routes, and one more that describes them all. */
export function withOpenApi(routes: Route[]): Route[] {
  let document: Record<string, unknown> | undefined;
  const contract = { summary: 'This document', open: true, answer: z.record(z.string(), z.unknown()) };
  const all: Route[] = [...routes, ...route('GET /openapi.json', contract, async () => (document ??= documentOf(all)))];
  return all;
}
