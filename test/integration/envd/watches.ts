import { type FilesystemEvent, FileNotFoundError, InvalidArgumentError, TimeoutError } from 'e2b';
import { expect, test } from 'vitest';
import { type EnvdRig, EVENTUALLY } from './rig.ts';

export function watchTests(rig: EnvdRig): void {
  async function watch(path: string, options = {}) {
    const events: FilesystemEvent[] = [];
    await rig.sdk.files.makeDir(path);
    const handle = await rig.sdk.files.watchDir(path, (event) => void events.push(event), options);
    return { events, handle, seen: () => events.map(({ type, name }) => `${type} ${name}`) };
  }
  const call = (method: string, request: object) => rig.unary(`filesystem.Filesystem/${method}`, request);

  test('a watch reports each kind of change in its own directory, and holds nothing once stopped', async () => {
    const { handle, seen } = await watch('/flat');
    await rig.sh('cd /flat; mkdir sub; echo >sub/unseen; echo >a; chmod 600 a; mv a b; rm b');
    const expected = ['create sub', 'create a', 'write a', 'chmod a', 'rename a', 'create b', 'remove b'];
    await expect.poll(seen, EVENTUALLY).toEqual(expected);
    await handle.stop();
    await expect.poll(() => rig.sh('ls -l /proc/1/fd'), EVENTUALLY).not.toContain('inotify');
  });

  test('a recursive watch follows new and moved directories, and can describe entries', async () => {
    const { events, handle, seen } = await watch('/deep', { recursive: true, includeEntry: true });
    await rig.sh('mkdir -p /deep/a/b; echo >/deep/a/b/first; mv /deep/a /deep/moved');
    await expect.poll(seen, EVENTUALLY).toContain('create moved');
    await rig.sdk.files.write('/deep/moved/b/second', 'x');
    await rig.sdk.files.remove('/deep/moved/b/first');
    await expect.poll(seen, EVENTUALLY).toContain('remove moved/b/first');
    expect(events.find(({ type, name }) => type === 'write' && name === 'moved/b/second')).toMatchObject({
      entry: { path: '/deep/moved/b/second', type: 'file' },
    });
    expect(events.at(-1)?.entry).toBeUndefined();
    await handle.stop();
  });

  test('a watch needs a directory, and ends at its timeout', async () => {
    await expect(rig.sdk.files.watchDir('/missing', () => undefined)).rejects.toThrow(FileNotFoundError);
    await expect(rig.sdk.files.watchDir('/etc/passwd', () => undefined)).rejects.toThrow(InvalidArgumentError);
    const ended = Promise.withResolvers<unknown>();
    await watch('/brief', { timeoutMs: 3000, onExit: ended.resolve });
    expect(await ended.promise).toBeInstanceOf(TimeoutError);
  });

  test('a polled watcher gives each event once, also to another host', async () => {
    await rig.sdk.files.makeDir('/polled');
    const watcher = (await call('CreateWatcher', { path: '/polled' })).body;
    await rig.sdk.files.makeDir('/polled/new');
    await rig.restartHost();
    const { events } = (await call('GetWatcherEvents', watcher)).body;
    expect(events).toContainEqual({ name: 'new', type: 'EVENT_TYPE_CREATE' });
    expect((await call('GetWatcherEvents', watcher)).body).toEqual({ events: [] });
    expect(await call('RemoveWatcher', watcher)).toEqual({ status: 200, body: {} });
    expect(await call('GetWatcherEvents', watcher)).toMatchObject({ status: 404, body: { code: 'not_found' } });
  });
}
