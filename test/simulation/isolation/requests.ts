// The smallest valid request for a route of the OpenAPI document, and the places in it where a name can stand.
import { RECEIVER, TAG } from './belongings.ts';

/** For fields whose schemas do not say all that they need. */
const EXAMPLES = {
  templateID: 'base',
  snapshotID: 'base',
  image: `${RECEIVER}:1/image`,
  images: [`${RECEIVER}:1/image`],
  url: `http://${RECEIVER}:1`,
  path: '/file',
  step: '1',
  startedBefore: '2100-01-01T00:00:00Z',
  tag: TAG,
  signatureSecret: 'x'.repeat(32),
  timeout: 3_600,
};

/** These name something outside the platform. */
const NOT_OURS = ['image', 'images', 'fromImage', 'url', 'extraBootArgs'];

export class Operation {
  constructor(method, path, { parameters = [], requestBody }, { schemas }) {
    Object.assign(this, { method, path, parameters, schemas, name: `${method} ${path}` });
    this.bodySchema = requestBody?.content['application/json']?.schema;
  }

  /** The schemas that this one may be. */
  #cases(schema) {
    if (schema.$ref) return this.#cases(this.schemas[schema.$ref.split('/').at(-1)]);
    if (Array.isArray(schema.type)) return schema.type.map((type) => ({ ...schema, type }));
    return (schema.anyOf ?? schema.oneOf)?.flatMap((each) => this.#cases(each)) ?? [schema];
  }

  #example(name, schema) {
    const [{ type, properties = {}, required = [], items, minimum = 1, enum: choices }] = this.#cases(schema);
    if (name in EXAMPLES || choices) return EXAMPLES[name] ?? choices[0];
    if (type === 'object') return Object.fromEntries(required.map((key) => [key, this.#example(key, properties[key])]));
    if (type === 'array') return [this.#example('', items)];
    return { integer: Math.max(minimum, 1), boolean: true }[type] ?? 'word';
  }

  /** Each is `{ place, name }`, and `isList` if it takes several texts. */
  get slots() {
    const fields = this.bodySchema
      ? this.#cases(this.bodySchema).flatMap(({ properties = {} }) => Object.entries(properties))
      : [];
    const all = [
      ...this.parameters
        .filter((each) => each.in !== 'header')
        .map(({ name, schema, in: place }) => ({ place, name, schema })),
      ...fields.map(([name, schema]) => ({ place: 'body', name, schema })),
    ];
    const isText = ({ type, enum: choices, format }) => type === 'string' && !choices && format !== 'date-time';
    return all.flatMap(({ place, name, schema }) => {
      const cases = this.#cases(schema);
      const isList = cases.some(({ items }) => items && this.#cases(items).some(isText));
      return (isList || cases.some(isText)) && !NOT_OURS.includes(name) ? { place, name, isList } : [];
    });
  }

  /** `thing` fills the path, and `text` goes into `slot`. Gives the arguments of `api`. */
  request(thing, slot, text) {
    const required = this.parameters.filter((each) => each.required);
    const inPlace = (place, valueOf) =>
      Object.fromEntries(required.filter((each) => each.in === place).map((each) => [each.name, valueOf(each)]));
    const parts = {
      path: inPlace('path', ({ name }) => EXAMPLES[name] ?? thing[name] ?? Object.values(thing)[0]),
      query: inPlace('query', ({ name, schema }) => this.#example(name, schema)),
      body: this.bodySchema && this.#example('', this.bodySchema),
    };
    if (slot) parts[slot.place][slot.name] = slot.isList ? [text] : text;
    const path = this.path.replace(/\{(\w+)\}/g, (_, name) => encodeURIComponent(parts.path[name]));
    return [this.method, `${path}?${new URLSearchParams(parts.query)}`, parts.body];
  }
}

export const operationsOf = ({ paths, components }) =>
  Object.entries(paths).flatMap(([path, methods]) =>
    Object.entries(methods)
      .filter(([, { security }]) => security === undefined)
      .map(([method, operation]) => new Operation(method.toUpperCase(), path, operation, components)),
  );
