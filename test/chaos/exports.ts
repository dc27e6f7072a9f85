// Exports a snapshot to an archive, whose layer must have the snapshot's files and no others of the run.
import { Readable } from 'node:stream';
import { execa } from 'execa';
import { Violation } from './model.ts';

/** The size of each file that the run has written, by path. */
async function sizesIn({ rig }, { exportID }) {
  const [{ url }] = rig.fleet.apiServers;
  const response = await fetch(`${url}/exports/${exportID}/archive`, { headers: { 'x-api-key': rig.team.key } });
  if (!response.ok) throw new Error(`${response.status}: ${await response.text()}`);
  // Of the blobs, only the layer is in gzip.
  const list = [
    '--extract',
    '--wildcards',
    'blobs/sha256/?*',
    '--to-command=tar --list --verbose --gzip || cat >/dev/null',
  ];
  const { stdout } = await execa('tar', list, { input: Readable.fromWeb(response.body), stderr: 'ignore' });
  return new Map(
    [...stdout.matchAll(/ (\d+) \S+ \S+ (home\/user\/w\d+)$/gm)].map(([, size, path]) => [`/${path}`, Number(size)]),
  );
}

export async function exportSnapshot(client, snapshot) {
  const { rig, model, checker } = client;
  const [begunAt, body] = [Date.now(), { snapshotID: snapshot.id, image: 'chaos', archive: true }];
  const start = () => rig.call('POST', '/exports', body);
  const { value } = await checker.attempt(`export ${snapshot.id}`, start, { mayFail: model.mayBeLost(snapshot) });
  if (!value) return;
  const path = `/exports/${value.exportID}`;
  const hasEnded = () => rig.get(path).then((view) => view.state !== 'running' && view);
  const view = await checker.until(`The end of ${path}`, hasEnded, { afterFaults: true });
  if (view.state === 'finished') {
    const sizes = await checker.until(`A download of ${path}`, () => sizesIn(client, view));
    const differences = snapshot.contents.withoutMemory().differences(sizes);
    if (differences.length > 0) throw new Violation(`In the export of ${snapshot.id}, ${differences.join(', ')}.`);
  } else if (!model.harmedSince(begunAt) && !model.mayBeLost(snapshot)) {
    throw new Violation(`The export of ${snapshot.id} failed, and no fault explains that: ${view.error}`);
  }
  await checker.attempt(`delete ${path}`, () => rig.call('DELETE', path));
}

/** Also those that no client was told of. */
export function deleteExports({ rig, checker }) {
  return checker.until('The end of all exports', async () => {
    const all = await rig.get('/exports');
    for (const { exportID } of all) await rig.call('DELETE', `/exports/${exportID}`);
    return all.length === 0;
  });
}
