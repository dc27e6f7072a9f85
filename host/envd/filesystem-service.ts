import type { MessageInitShape } from '@bufbuild/protobuf';
import { z } from 'zod';
import type { Entry } from '../agent/files.ts';
import type { WatchEvent, WatchOptions } from '../agent/watches.ts';
import { type Rpc, rpcOf, serviceRoutes, withKeepalives } from './connect.ts';
import { entryInfo, Path, placeOf } from './entries.ts';
import { parse } from './exchange.ts';
import {
  type EventSchema,
  EventType,
  Filesystem,
  type Watcher,
  type WatchRequest,
  type WatchResponseSchema,
} from './proto/filesystem_pb.ts';
import { asStep } from './steps.ts';

type WatchResponse = MessageInitShape<typeof WatchResponseSchema>;

const KEEPALIVE: WatchResponse = { kind: { case: 'keepalive', value: {} } };
const EVENT_TYPES: Record<WatchEvent['change'], EventType> = {
  create: EventType.CREATE,
  write: EventType.WRITE,
  remove: EventType.REMOVE,
  rename: EventType.RENAME,
  chmod: EventType.CHMOD,
};

const AtPath = z.object({ path: Path });
// An empty path means the home, which a request that forgot its path must not move or remove.
const NamedPath = Path.min(1);
const Move = z.object({ source: NamedPath, destination: NamedPath });
const Remove = z.object({ path: NamedPath });

const pathOf = (request: { path: string }): string => parse(AtPath, request).path;

/** No watcher has the id 0, so any other text is simply not found. */
const idOf = ({ watcherId }: Watcher): number => (/^\d{1,15}$/.test(watcherId) ? Number(watcherId) : 0);

function watchOptions(request: WatchRequest, user: string): WatchOptions {
  const { recursive, includeEntry, allowNetworkMounts } = request;
  return { at: placeOf(pathOf(request), user), recursive, includeEntry, allowNetworkMounts };
}

const eventInfo = ({ change, name, entry }: WatchEvent): MessageInitShape<typeof EventSchema> => ({
  name,
  type: EVENT_TYPES[change],
  entry: entry && entryInfo(entry),
});

async function* watch(request: WatchRequest, { sandbox, user, signal }: Rpc): AsyncGenerator<WatchResponse> {
  const batches = await sandbox.agent.watches.stream(watchOptions(request, user), signal);
  yield { kind: { case: 'start', value: {} } };
  for await (const batch of batches) {
    for (const event of batch) yield { kind: { case: 'filesystem', value: eventInfo(event) } };
  }
}

export const filesystemRoutes = serviceRoutes(Filesystem, {
  async stat(request, context) {
    const { sandbox, user, signal } = rpcOf(context);
    return { entry: entryInfo(await sandbox.agent.files.stat(placeOf(pathOf(request), user), signal)) };
  },

  async listDir(request, context) {
    const { sandbox, user, signal } = rpcOf(context);
    const entries = await sandbox.agent.files.list(placeOf(pathOf(request), user), request.depth || 1, signal);
    return { entries: entries.map(entryInfo) };
  },

  async makeDir(request, context) {
    const { sandbox, user, signal } = rpcOf(context);
    const path = pathOf(request);
    const make = (): Promise<Entry> => sandbox.agent.files.makeDirectory(placeOf(path, user), signal);
    return { entry: entryInfo(await asStep(sandbox, { kind: 'mkdir', paths: [path], user }, make)) };
  },

  async move(request, context) {
    const { sandbox, user, signal } = rpcOf(context);
    const { source, destination } = parse(Move, request);
    const move = (): Promise<Entry> => sandbox.agent.files.move(placeOf(source, user), destination, signal);
    return { entry: entryInfo(await asStep(sandbox, { kind: 'move', paths: [source, destination], user }, move)) };
  },

  async remove(request, context) {
    const { sandbox, user, signal } = rpcOf(context);
    const { path } = parse(Remove, request);
    await asStep(sandbox, { kind: 'remove', paths: [path], user }, () =>
      sandbox.agent.files.remove({ path, user }, signal),
    );
    return {};
  },

  watchDir(request, context) {
    const rpc = rpcOf(context);
    return withKeepalives(watch(request, rpc), KEEPALIVE, rpc);
  },

  async createWatcher(request, context) {
    const { sandbox, user, signal } = rpcOf(context);
    return { watcherId: String(await sandbox.agent.watches.create(watchOptions(request, user), signal)) };
  },

  async getWatcherEvents(watcher, context) {
    const { sandbox, signal } = rpcOf(context);
    return { events: (await sandbox.agent.watches.poll(idOf(watcher), signal)).map(eventInfo) };
  },

  async removeWatcher(watcher, context) {
    const { sandbox, signal } = rpcOf(context);
    await sandbox.agent.watches.remove(idOf(watcher), signal);
    return {};
  },
});
