// A request that names its sandbox by headers or by a signature is answered on the API's own origin, where the console
// holds a key. So a browser must give that answer none of the origin's rights, and keep nothing of it for the origin.
import type { IncomingMessage, ServerResponse } from 'node:http';
import type { Headers } from '../../fleet/relay/index.ts';
import { sendJson } from '../../util/http.ts';
import { isConsolePath } from '../console/index.ts';
import { ID_HEADERS } from './target.ts';

/** Without `allow-same-origin`, the page's origin is opaque: it has no storage, cookies or service worker. */
const OPAQUE_ORIGIN = 'sandbox allow-scripts allow-forms allow-popups allow-modals allow-downloads allow-pointer-lock';

/** Each would outlast the answer and apply to the whole origin, or join the page to the console's group of windows. */
const FOR_THE_ORIGIN = [
  'alt-svc',
  'nel',
  'service-worker-allowed',
  'cross-origin-opener-policy',
  'clear-site-data',
  'strict-transport-security',
];

/** The guest's headers, with ours beside them. A browser enforces every policy that it is given. */
export function confined(headers: Headers, { url = '' }: IncomingMessage): Headers {
  const isOurPath = isConsolePath(url.split('?', 1)[0] ?? '');
  const added: Headers = {
    'content-security-policy': OPAQUE_ORIGIN,
    // No cache may give this answer to a request that lacks these headers.
    vary: ID_HEADERS.join(', '),
    ...(isOurPath && { 'cache-control': 'no-store' }),
  };
  const kept = Object.entries(headers).flatMap(([spelling, value]): [string, string | string[]][] => {
    const name = spelling.toLowerCase();
    if (FOR_THE_ORIGIN.includes(name)) return [];
    if (!Object.hasOwn(added, name)) return [[spelling, value]];
    // Ours comes first, where no open quote of the guest's can swallow it.
    added[name] = [added[name] ?? [], value].flat();
    return [];
  });
  return { ...Object.fromEntries(kept), ...added };
}

/**
 * True if the request is for a service worker's script, which is refused. Only a page that an earlier release served can
 * have registered one, and the answer removes it.
 */
export function refuseServiceWorker({ headers }: IncomingMessage, res: ServerResponse): boolean {
  if (headers['service-worker'] === undefined) return false;
  const message = "A guest cannot have a service worker on the API's origin; address its port by host name.";
  sendJson(res, 403, { code: 403, message }, { 'clear-site-data': '"storage"' });
  return true;
}
