import Ajv from 'ajv/dist/2020.js';
import addFormats from 'ajv-formats';
import { expect } from 'vitest';

/** Forbids every field that a schema does not name. */
const closed = (schema) =>
  JSON.parse(JSON.stringify(schema), (_key, value) =>
    value?.type === 'object' && value.properties ? { additionalProperties: false, ...value } : value,
  );

/** Makes `server.api` fail for an answer, or for the body of a successful request, that the served document does not allow. */
export async function holdToDocument(server) {
  const api = server.api.bind(server);
  const { paths, components } = (await api('GET', '/openapi.json')).body;
  const ajv = addFormats(new Ajv({ strict: false, allErrors: true }));
  const validators = new Map();

  function check(name, content, value, shape = (schema) => schema) {
    const schema = content['application/json'].schema;
    if (!validators.has(name)) validators.set(name, ajv.compile(shape({ ...schema, components })));
    const validate = validators.get(name);
    expect(validate(value) || validate.errors, `${name}: ${JSON.stringify(value)}`).toBe(true);
  }

  server.api = async (method, url, body, headers) => {
    const answer = await api(method, url, body, headers);
    const verb = method.toLowerCase();
    const [path] = Object.keys(paths)
      .filter((each) => paths[each][verb] && new RegExp(`^${each.replace(/\{\w+\}/g, '[^/?]+')}(\\?|$)`).test(url))
      .sort((a, b) => a.split('{').length - b.split('{').length);
    if (headers?.['e2b-sandbox-id']) return answer;
    expect(path, `${method} ${url} is in the document`).toBeDefined();

    const { requestBody, responses } = paths[path][verb];
    const status = answer.status < 400 ? answer.status : 'default';
    expect(Object.keys(responses), `${method} ${path}`).toContain(String(status));
    const { content } = responses[status];
    if (content) check(`the ${status} answer to ${method} ${path}`, content, answer.body, closed);
    else expect(answer.body).toBeUndefined();
    if (body && status !== 'default') check(`the body of ${method} ${path}`, requestBody.content, body);
    return answer;
  };
}
