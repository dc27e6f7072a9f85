import { AGENT_PORT } from '../../domain/guest.ts';
import { isAgentError } from '../agent/errors.ts';
import type { EnvdSandbox } from '../envd/index.ts';

const TABLES = ['/proc/net/tcp', '/proc/net/tcp6'];
/** The kernel lists listeners before connections, so the start of a table has them all. */
const TABLE_BYTES = 256 * 1024;
const TIMEOUT_MS = 4_000;
/** A row's number, its two addresses, and the state LISTEN. */
const LISTENER = /^ *\d+: [0-9A-F]+:([0-9A-F]{4}) [0-9A-F]+:0000 0A /gm;

/** In ascending order, without the agent's own. */
export function listenersIn(table: string): number[] {
  const ports = new Set([...table.matchAll(LISTENER)].map(([, hex = '']) => parseInt(hex, 16)));
  return [...ports].filter((port) => port !== AGENT_PORT).sort((a, b) => a - b);
}

export async function listeningPorts({ agent }: Pick<EnvdSandbox, 'agent'>): Promise<number[]> {
  const signal = AbortSignal.timeout(TIMEOUT_MS);
  async function read(path: string): Promise<string> {
    const file = await agent.files.read({ path, user: 'root' }, { length: TABLE_BYTES }, signal);
    let table = '';
    for await (const bytes of file.content) {
      table += bytes.toString('latin1');
      if (table.length > TABLE_BYTES) break;
    }
    return table;
  }
  const tables = TABLES.map((path) =>
    read(path).catch((error: unknown) => (isAgentError(error, 'not-found') ? '' : Promise.reject(error))),
  );
  return listenersIn((await Promise.all(tables)).join('\n'));
}
