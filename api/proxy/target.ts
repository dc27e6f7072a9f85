import type { IncomingMessage } from 'node:http';
import { ENVD_PORT } from '../../domain/guest.ts';

const SANDBOX_HOST = /^(\d{1,5})-([a-z0-9]{20})\./;
const SIGNED_FILE_URL = /^\/files\?(.*&)?signature=/;
const PROXY_PREFIX = /^\/proxy(\/|$|(?=\?))/;

export const ID_HEADERS = ['e2b-sandbox-id', 'x-agentenv-sandbox-id'];
const PORT_HEADERS = ['e2b-sandbox-port', 'x-agentenv-target-port'];
export const ROUTING_HEADERS = [...ID_HEADERS, ...PORT_HEADERS];

/** Which sandbox a request is for, and what it asks of it. A signed file URL names none. */
export interface Target {
  id?: string;
  port: string;
  path: string;
  /** It is addressed by a host name of the sandbox's own, and not at the API's. */
  hasOwnOrigin?: true;
}

/** The sandbox that a request is for, or undefined if it is for the API. */
export function targetOf({ headers, url: path = '/' }: IncomingMessage): Target | undefined {
  const [, port, id] = SANDBOX_HOST.exec(headers.host?.toLowerCase() ?? '') ?? [];
  if (port !== undefined) return { id, port, path, hasOwnOrigin: true };
  const first = (names: string[]): string | undefined => names.flatMap((name) => headers[name] ?? [])[0];
  const named = first(ID_HEADERS);
  if (named === undefined) return SIGNED_FILE_URL.test(path) ? { port: String(ENVD_PORT), path } : undefined;
  return { id: named, port: first(PORT_HEADERS) ?? String(ENVD_PORT), path: path.replace(PROXY_PREFIX, '/') };
}
