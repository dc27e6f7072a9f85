// Requests for a route of the OpenAPI document: mostly of the right shape, so that they get past its schema.
import * as fc from 'fast-check';
import { hostileNumber, hostileText, spoiled } from '../../support/hostile.ts';

/** `known` are texts that mean something to the server, such as ids. */
export function requestsFor({ path, parameters = [], requestBody }, { schemas }, known) {
  const anyText = fc.oneof(hostileText, fc.constantFrom(...known));

  function shaped(schema) {
    const { $ref, anyOf, oneOf, type, properties, required, additionalProperties, items } = schema;
    if ($ref) return shaped(schemas[$ref.split('/').at(-1)]);
    if (anyOf ?? oneOf) return fc.oneof(...(anyOf ?? oneOf).map(shaped));
    if (schema.enum ?? schema.const) return fc.constantFrom(...(schema.enum ?? [schema.const]));
    if (properties) {
      const fields = Object.entries(properties).map(([name, field]) => {
        const value = spoiled(shaped(field), 10);
        // With all of many optional fields, one would always be wrong.
        return [name, required?.includes(name) ? value : fc.oneof(value, ...Array(4).fill(fc.constant(undefined)))];
      });
      return fc.record(Object.fromEntries(fields));
    }
    const { minimum = 0, maximum = 2 ** 53 - 1 } = schema;
    const byType = {
      object: () => fc.dictionary(hostileText, shaped(additionalProperties ?? {}), { maxKeys: 3 }),
      array: () => fc.array(shaped(items ?? {}), { maxLength: 3 }),
      integer: () => fc.oneof(hostileNumber, fc.constantFrom(minimum, maximum)),
      number: () => hostileNumber,
      boolean: fc.boolean,
      null: () => fc.constant(null),
    };
    return byType[type]?.() ?? anyText;
  }

  const escaped = (value) => encodeURIComponent(String(value).toWellFormed());
  const valuesIn = (place, requiredKeys) => {
    const fields = parameters.filter((each) => each.in === place);
    const of = ({ schema }) => (place === 'path' ? anyText : shaped(schema));
    return fc.record(Object.fromEntries(fields.map((field) => [field.name, of(field)])), { requiredKeys });
  };
  const body = requestBody?.content['application/json'];
  return fc
    .record({
      inPath: valuesIn('path'),
      query: valuesIn('query', []),
      headers: valuesIn('header', []),
      body: body ? spoiled(shaped(body.schema), 10) : fc.constant(undefined),
    })
    .map(({ inPath, query, headers, body }) => ({
      // An empty or dotted part would make it another route.
      url: `${path.replace(/\{(\w+)\}/g, (_, name) => escaped(inPath[name]).replace(/^\.*$/, '%20'))}?${Object.entries(
        query,
      )
        .map((pair) => pair.map(escaped).join('='))
        .join('&')}`,
      headers: Object.fromEntries(Object.entries(headers).map(([name, value]) => [name, escaped(value)])),
      body: JSON.stringify(body),
    }));
}
