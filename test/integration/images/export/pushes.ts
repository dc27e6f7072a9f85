import { randomUUID } from 'node:crypto';
import { mkdtemp, writeFile } from 'node:fs/promises';
import { join } from 'node:path';
import { buffer } from 'node:stream/consumers';
import { expect, onTestFinished, test } from 'vitest';
import { parseImageReference } from '../../../../domain/images/reference.ts';
import { DEFAULT_TEAM } from '../../../../domain/teams.ts';
import { RegistryClient } from '../../../../host/images/index.ts';
import { digestOf } from '../../../../host/images/source.ts';
import { overlaybdLayers } from '../../../support/image-disks.ts';
import { listen, NO_LOGINS, sources } from '../../../support/image-server.ts';
import { file, image, layer } from '../../../support/images.ts';
import { REGISTRY_LOGIN, startRegistry } from '../../../support/registry.ts';
import { describeTree } from './rig.ts';

const { username, password } = REGISTRY_LOGIN;
const CHANGE = [[file('new', 'new')]];
const NEVER = new AbortController().signal;

const newImage = (options) => {
  const lower = layer([file('a', randomUUID())]);
  return image([lower, layer([file('b', randomUUID())], options ? 'gzip' : 'zstd'), lower], {}, options);
};
const digestsOf = ({ layers }) => layers.map(({ digest }) => digest);
const pulled = (name) => sources()(name, REGISTRY_LOGIN).resolve();

async function another(auth) {
  const registry = await startRegistry({ auth });
  onTestFinished(registry.stop);
  return { registry, logins: { [registry.host]: { username, password } } };
}

/** A registry that has nothing, and wants its uploads at `location`. */
const emptyRegistry = (location, put) =>
  listen(async (req, res) => {
    if (!req.headers.authorization) res.writeHead(401, { 'www-authenticate': 'Basic' }).end();
    else if (req.method === 'POST') res.writeHead(202, { location }).end();
    else if (req.method === 'PUT') put(await buffer(req), res, req);
    else res.writeHead(404).end();
  });

function targetAt(name, options) {
  const client = new RegistryClient({ env: NO_LOGINS, retry: { firstDelayMs: 1 }, ...options });
  onTestFinished(() => client.close());
  return client.for(DEFAULT_TEAM).target(parseImageReference(name), { username, password });
}

const BYTES = Buffer.from('bytes');
const BLOB = { digest: digestOf(BYTES), size: BYTES.length, read: () => BYTES };

export function pushes(rig) {
  test.for(['basic', 'bearer'])(
    "with %s logins, the source's own blobs are mounted within its registry",
    async (auth) => {
      const [{ registry, logins }, source] = [await another(auth), newImage()];
      const snapshot = await rig.snapshot(await rig.pull(source, registry), CHANGE);
      registry.uploads.length = 0;
      const name = `${registry.host}/team/out:1`;
      const result = await rig.export(snapshot, { image: name, logins });
      expect(result).toMatchObject({ layers: 4, sourceLayers: 3, notes: [] });
      expect([
        registry.uploads.length,
        digestsOf(source).map((digest) => registry.downloaded(digest).requests),
      ]).toEqual([2, [0, 0, 0]]);
      const { digest, layers } = await pulled(name);
      expect(digest).toBe(result.digest);
      expect(layers.slice(0, 3)).toMatchObject(
        source.layers.map(({ digest, diffId, mediaType }) => ({ digest, diffId, mediaType })),
      );
    },
  );

  test("another registry gets each blob once, under OCI's types, and the same digest as an archive has", async () => {
    const [{ registry }, source] = [await another(), newImage({ docker: true })];
    const snapshot = await rig.snapshot(await rig.pull(source), CHANGE);
    const { digest } = await rig.export(snapshot, { image: `${registry.host}/out:1` });
    await rig.export(snapshot, { image: `${registry.host}/out:2` });
    expect(registry.uploads).toEqual([...new Set(digestsOf(source)), expect.any(String), expect.any(String)]);
    const archive = await rig.archive(snapshot);
    expect([archive.digest, (await pulled(`${registry.host}/out:2`)).digest]).toEqual([digest, digest]);
    expect(archive.manifest.layers.map(({ mediaType }) => mediaType)).toEqual(
      Array(4).fill('application/vnd.oci.image.layer.v1.tar+gzip'),
    );
    expect(Object.keys(await describeTree(await archive.unpack()))).toEqual(['/a', '/b', '/new']);
  });

  test('a repeat changes nothing, and a tag with another image moves only by force', async () => {
    const source = await rig.pull(newImage());
    const [first, second] = [await rig.snapshot(source, CHANGE), await rig.snapshot(source)];
    const name = `${rig.registry.host}/taken:1`;
    const { digest } = await rig.export(first, { image: name });
    expect(await rig.export(first, { image: name })).toMatchObject({
      digest,
      layers: 4,
      notes: [expect.stringContaining('already')],
    });
    await expect(rig.export(second, { image: name })).rejects.toMatchObject({
      kind: 'conflict',
      message: expect.stringContaining('--force'),
    });
    expect((await pulled(name)).digest).toBe(digest);
    expect((await rig.export(second, { image: name, force: true })).digest).toBe((await pulled(name)).digest);
    expect((await pulled(name)).digest).not.toBe(digest);
  });

  test('a tag that is taken while the layer is packed stays', async () => {
    const [other, snapshot] = [newImage(), await rig.snapshot(await rig.pull(newImage()), CHANGE)];
    let hasManifest = false;
    const { host, requests } = await listen((req, res) => {
      if (req.url.includes('/manifests/')) res.writeHead(hasManifest ? 200 : 404).end(other.bytes);
      else res.writeHead(req.method === 'POST' ? 202 : 200, { location: '/upload' }).end();
    });
    const report = ({ phase }) => (hasManifest ||= phase === 'packing');
    await expect(rig.export(snapshot, { image: `${host}/out:1`, report })).rejects.toThrow('is another image');
    expect(requests.filter(({ method }) => method === 'PUT')).toEqual([]);
  });

  test("the host's login reads the source, and never pushes", async () => {
    const { registry } = await another('basic');
    const snapshot = await rig.snapshot(await rig.pull(newImage(), registry), CHANGE);
    rig.env.DOCKER_CONFIG = await mkdtemp(join(rig.disks.folder, 'docker-'));
    onTestFinished(() => delete rig.env.DOCKER_CONFIG);
    const auths = { [registry.host]: { auth: btoa(`${username}:${password}`) } };
    await writeFile(join(rig.env.DOCKER_CONFIG, 'config.json'), JSON.stringify({ auths }));
    expect(await rig.archive(snapshot)).toMatchObject({ sourceLayers: 3 });
    const name = `${registry.host}/out:1`;
    await expect(rig.export(snapshot, { image: name })).rejects.toThrow('refused a push to out; give a login');
    const logins = { [registry.host]: { username, password: 'wrong' } };
    await expect(rig.export(snapshot, { image: name, logins })).rejects.toThrow('check the login');
  });

  test.for([
    ['has lost a layer', /is missing/, ({ registry, source }) => registry.lose(source.layers[1].digest)],
    ['is down', /cannot be reached/, ({ registry }) => registry.stop()],
    ['wants a login', /give credentials/, ({ logins, registry }) => delete logins[registry.host]],
    [
      "is another team's",
      /^The image is one layer, because no image that this team has pulled[^/]*$/,
      ({ origin }) => (origin.teamId = randomUUID()),
    ],
  ])("if the source's registry %s, the image is one layer and says so", async ([, reason, change]) => {
    const [{ registry, logins }, source] = [await another('basic'), newImage()];
    const { stack, origin } = await rig.pull(source, registry);
    await change({ registry, logins, source, origin });
    const snapshot = await rig.snapshot({ stack, origin }, CHANGE);
    const expected = { layers: 1, sourceLayers: 0, notes: [expect.stringMatching(reason)] };
    expect(await rig.export(snapshot, { image: `${rig.registry.host}/${randomUUID()}:1`, logins })).toMatchObject(
      expected,
    );
    const archive = await rig.archive(snapshot, { logins });
    expect(archive).toMatchObject(expected);
    expect(Object.keys(await describeTree(await archive.unpack()))).toEqual(['/a', '/b', '/new']);
  });

  test('a source in overlaybd form gives one ordinary layer', async () => {
    const [entries, name] = [[file('a', 'a')], 'overlaybd'];
    const { stack, origin } = await rig.pull(image([layer(entries)]));
    const source = image(await overlaybdLayers([entries]));
    origin.image = (await rig.registry.push(name, source)).replace(':latest', `@${source.digest}`);
    const archive = await rig.archive(await rig.snapshot({ stack, origin }, CHANGE));
    expect([archive.notes, await archive.names()]).toEqual([[expect.stringContaining('overlaybd form')], ['a', 'new']]);
  });

  test('an upload goes where the registry says, again after a failure, and takes no login to another origin', async () => {
    const bodies = [];
    const storage = await listen(async (req, res) => {
      if (req.method === 'PUT') bodies.push(String(await buffer(req)));
      res.writeHead(bodies.length > 1 ? 201 : 503).end();
    });
    const { host } = await emptyRegistry(`http://${storage.host}/up?state=a%2Fb`);
    await targetAt(`${host}/out`).putBlob(BLOB, NEVER);
    expect(bodies).toEqual(['bytes', 'bytes']);
    const put = `PUT /up?state=a%2Fb&digest=${encodeURIComponent(BLOB.digest)} undefined`;
    expect(storage.requests.map(({ method, url, headers }) => `${method} ${url} ${headers.authorization}`)).toEqual([
      ...[put, 'DELETE /up?state=a%2Fb undefined', put],
    ]);
  });

  test('a write follows a 307 with its body, and takes no other redirect for a success', async () => {
    let status = 307;
    const bodies = [];
    const { host } = await emptyRegistry('/up', (body, res, req) => {
      bodies.push(String(body));
      res.writeHead(req.url === '/moved' ? 201 : status, { location: '/moved' }).end();
    });
    await targetAt(`${host}/out`).putBlob(BLOB, NEVER);
    expect(bodies).toEqual(['bytes', 'bytes']);
    status = 302;
    await expect(targetAt(`${host}/out`).putBlob(BLOB, NEVER)).rejects.toThrow('answered 302');
  });
}
