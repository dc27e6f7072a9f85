import { once } from 'node:events';
import { request } from 'node:http';
import { join } from 'node:path';
import { homeVolumesDir } from '../../host/volumes/folder.ts';

const urlOf = (server, { volumeId }, route) => `${server.url}/volumecontent/${volumeId}/${route}`;
const headersOf = ({ token }) => ({ authorization: `Bearer ${token}` });

/** Calls a content route, such as `file?path=/a`, with the SDK's `Volume`. */
export const fetchContent = (server, volume, method, route, { headers, body } = {}) =>
  fetch(urlOf(server, volume, route), { method, headers: { ...headersOf(volume), ...headers }, body });

/** A request whose body the test writes, and whose answer it reads, at its own pace. */
export function openContent(server, volume, method, route) {
  const outgoing = request(urlOf(server, volume, route), { method, headers: headersOf(volume), agent: false });
  const answer = once(
    outgoing.on('error', () => undefined),
    'response',
  ).then(([incoming]) => incoming);
  answer.catch(() => undefined);
  if (method === 'GET') outgoing.end();
  else outgoing.flushHeaders();
  return { outgoing, answer };
}

/** A volume's folder under `aenv serve`, for a test that plays a crash or a guest. */
export const folderOf = ({ home }, { volumeId }) => join(homeVolumesDir(home), 'data', volumeId);
