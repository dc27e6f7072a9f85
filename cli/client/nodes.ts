import { AenvError } from '../../domain/errors.ts';
import { NodeDetail, NodeView } from '../../domain/hosts/nodes.ts';
import { HostName } from '../../domain/names.ts';
import { type Api, poll, route } from './api.ts';
import { note, type OutputOptions, print, printList } from './output.ts';
import { withProgress } from './progress.ts';

function nodePath(name: string): string {
  if (HostName.safeParse(name).success) return route`/nodes/${name}`;
  throw new AenvError('invalid', `"${name}" is not a node's name; see \`aenv node ls\`.`);
}

export async function list(api: Api, options: OutputOptions): Promise<void> {
  printList(await api.list('/nodes', NodeView), options, {
    NODE: (node) => node.id,
    STATE: (node) => node.state,
    VMM: (node) => node.vmm,
    SANDBOXES: ({ load }) => load?.sandboxCount,
    CPUS: ({ load }) => load && `${load.allocatedCpuCount}/${load.cpuCount}`,
    MEMORY: ({ load }) => load && `${load.allocatedMemoryMB}/${load.memoryMB} MiB`,
    'LOCAL SNAPSHOTS': ({ load }) => load?.localSnapshotCount,
    URL: (node) => node.url,
    PROBLEM: (node) => node.problem,
  });
}

export async function drain(api: Api, name: string, { detach }: { detach?: boolean }): Promise<void> {
  const path = nodePath(name);
  await api.send('POST', `${path}/drain`);
  if (detach) return print(name);
  await withProgress(`Draining ${name}`, (progress) =>
    poll(async () => {
      const { state, sandboxIDs, waitingFor } = await api.get(path, NodeDetail);
      if (state === 'lost')
        throw new AenvError('failed', `Node ${name} was lost before it had drained; check that host.`);
      if (state === 'ready') throw new AenvError('conflict', `The drain of ${name} was called off; drain it again.`);
      progress.detail =
        state === 'unreachable' ? 'it does not answer' : (waitingFor ?? `${sandboxIDs.length} sandboxes left`);
      return state === 'drained';
    }),
  );
  note(`Node ${name} is drained: it runs nothing, and all that it held is durable.`);
  print(name);
}

export async function undrain(api: Api, name: string): Promise<void> {
  await api.send('DELETE', `${nodePath(name)}/drain`);
  print(name);
}

export async function remove(api: Api, name: string, { force = false }: { force?: boolean }): Promise<void> {
  const path = nodePath(name);
  await api.send('DELETE', `${path}?force=${force}`);
  note(`Node ${name} is declared lost. Its sandboxes are told once its lease has run out, within 15 s.`);
  print(name);
}
