// Templates with attached drives, made through the API from uploaded images, so that no registry is needed.
import { equal } from 'node:assert/strict';
import { createHash } from 'node:crypto';
import { directory, file, image, layer, ociArchive } from './images.ts';
import { eventually } from './server.ts';

const BUILD_TIMEOUT_MS = 600_000;

/** It has `/hello`, and the folder `/open` in which anyone may write. */
export const smallImage = () => image([layer([file('hello', 'hello\n'), directory('open', { mode: 0o777 })])]);

async function ok(client, method, path, body) {
  const { status, body: answer } = await client.api(method, path, body);
  equal(status < 300, true, `${method} ${path}: ${answer?.message}`);
  return answer;
}

async function upload(client, templateID, root) {
  const bytes = ociArchive({ 'drive:1': root });
  const archive = createHash('sha256').update(bytes).digest('hex');
  const { url } = await ok(client, 'GET', `/templates/${templateID}/files/${archive}`);
  equal((await fetch(url, { method: 'PUT', body: bytes })).status, 200);
  return { archive };
}

/**
 * Builds a template, and gives the build's last status. `client` is a server, an API server or a team. A drive may have
 * an `image` from images.ts in place of its `source`. `size` goes into the request, and the rest into the build's start.
 */
export async function buildWithDrives(client, name, { drives, size, ...plan }) {
  const { templateID, buildID } = await ok(client, 'POST', '/v3/templates', { name, ...size });
  const withSource = async ({ image: root, ...drive }) =>
    root ? { ...drive, source: await upload(client, templateID, root) } : drive;
  const attachedDrives = drives && (await Promise.all(drives.map(withSource)));
  const build = `/templates/${templateID}/builds/${buildID}`;
  await ok(client, 'POST', `/v2${build}`, { ...plan, attachedDrives });
  return eventually(async () => {
    const progress = await ok(client, 'GET', `${build}/status`);
    return progress.status !== 'building' && progress;
  }, BUILD_TIMEOUT_MS);
}

/** `base`, at its size, with drives: by default a read-only one that has `/mnt/data/hello`. Returns its name. */
export async function templateWithDrive(
  client,
  name = 'with-drive',
  drives = [{ driveID: 'data', image: smallImage() }],
) {
  const base = (await ok(client, 'GET', '/templates')).find(({ aliases }) => aliases.includes('base'));
  const size = { cpuCount: base.cpuCount, memoryMB: base.memoryMB };
  const { status, reason } = await buildWithDrives(client, name, { fromTemplate: 'base', drives, size });
  equal(status, 'ready', reason?.message);
  return name;
}
