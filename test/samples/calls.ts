// What the scenes share. A `client` is a server or a team.
import { sandboxWorkflowId } from '../../domain/names.ts';
import { eventually } from '../support/server.ts';

export const LONG = { timeoutMs: 600_000 };
export const SMALL = { cpuCount: 1, memoryMB: 256 };

export const idOf = ({ sandboxId }) => sandboxWorkflowId(sandboxId);

export async function call(client, method, path, body) {
  const answer = await client.api(method, path, body);
  if (answer.status >= 300) throw new Error(`${method} ${path}: ${JSON.stringify(answer.body)}`);
  return answer.body;
}

export const untilDurable = (client, snapshot) =>
  eventually(async () => (await call(client, 'GET', `/snapshots/${snapshot}`)).durability === 'durable');
