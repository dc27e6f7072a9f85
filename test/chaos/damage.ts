// Flipped bits.
import { closeSync, fstatSync, globSync, openSync, readSync, writeSync } from 'node:fs';
import { join } from 'node:path';
import { GetObjectCommand, PutObjectCommand } from '@aws-sdk/client-s3';
import { Sandbox } from 'e2b';
import { keys } from '../../store/keys.ts';
import { S3_BUCKET } from '../support/s3.ts';
import { recordedStatus } from '../support/server.ts';
import { createFrom, kill } from './calls.ts';
import { Violation } from './model.ts';
import { HOUR_MS } from './rig.ts';

const FILES_DAMAGED = 16;
const FILL = 'head -c 4M /dev/urandom > data && sync';
/** Once from the guest's memory, and once from its disk. */
const READ = 'set -o pipefail; cksum < data && dd if=data iflag=direct bs=1M status=none | cksum';

/** False if the file has been evicted. */
function flipBit(random, path) {
  let file;
  try {
    file = openSync(path, 'r+');
  } catch {
    return false;
  }
  const [byte, position] = [Buffer.alloc(1), random.between(0, Math.max(0, fstatSync(file).size - 1))];
  readSync(file, byte, 0, 1, position);
  byte[0] ^= 1 << random.between(0, 7);
  writeSync(file, byte, 0, 1, position);
  closeSync(file);
  return true;
}

/** It must cost nothing. Says whether the host had anything cached. */
export function damageCache({ random }, { home }) {
  const files = globSync(join(home, 'host/blockd/cache/**/*'), { withFileTypes: true }).filter((each) => each.isFile());
  for (let count = 0; count < Math.min(FILES_DAMAGED, files.length); count++) {
    const { parentPath, name } = random.pick(files);
    flipBit(random, join(parentPath, name));
  }
  return files.length > 0;
}

function bucketOf({ fleet: { s3 } }) {
  const at = (key) => ({ Bucket: S3_BUCKET, Key: `store/${key}` });
  return {
    get: async (key) =>
      Buffer.from(await (await s3.client.send(new GetObjectCommand(at(key)))).Body.transformToByteArray()),
    put: (key, Body) => s3.client.send(new PutObjectCommand({ ...at(key), Body })),
  };
}

/** A sandbox with data in it, durably paused. `resumeAndRead` finds a violation if it was served the damage in `place`. */
async function pausedWithData(client) {
  const { rig, checker, random } = client;
  const sandbox = await checker.until('A create', async () => (await createFrom(client)).born[0]);
  const { id, sdk } = sandbox;
  const { stdout: sums } = await checker.until('A command', () => sdk.commands.run(`${FILL} && ${READ}`));
  await checker.until('A durable pause', async () => {
    await sdk.pause();
    return (await rig.get(`/sandboxes/${id}`)).durability === 'durable';
  });
  const { host, snapshot } = await recordedStatus(rig.fleet.temporal, id);
  const { disk, memory } = JSON.parse(await bucketOf(rig).get(keys.manifest(snapshot.id)));

  async function resumeAndRead(place) {
    const resumed = await Sandbox.connect(id, { ...rig.sdkOptions(random), timeoutMs: HOUR_MS });
    const { stdout } = await resumed.commands.run(READ);
    if (stdout !== sums) throw new Violation(`${id} was served the damage in ${place}.`);
    return true;
  }
  return { sandbox, host, snapshot, disk, memory, resumeAndRead };
}

/** Damages a host's own copies of a durable snapshot, and resumes it there. The store must make up for all of it. */
export async function damageHost(client) {
  const { rig, checker, random } = client;
  const { sandbox, host, snapshot, disk, memory, resumeAndRead } = await pausedWithData(client);
  const { home } = rig.hosts.find(({ name }) => name === host);
  const layers = [disk, memory.layers].map((chain) => `layers/${chain.at(-1).id}`);
  const files = [...layers, `snapshots/${snapshot.id}.json`, `snapshots/${snapshot.id}.state`];
  const damaged = files.filter((file) => flipBit(random, join(home, 'host', file)));

  const others = rig.hosts.filter(({ name }) => name !== host).map(({ name }) => `/nodes/${name}/drain`);
  for (const path of others) await checker.until('A drain', () => rig.call('POST', path));
  await checker.until(`A resume of ${sandbox.id}`, () => resumeAndRead(`${host}'s ${damaged.join(', ')}`));
  for (const path of others) await checker.until('An undrain', () => rig.call('DELETE', path));
  await kill(client, sandbox);
  return damaged.some((file) => layers.includes(file));
}

/** Damages a paused sandbox in the store, and resumes it on a host that has to read it from there. */
export async function damageStore(client) {
  const { rig, model, checker, random } = client;
  const { sandbox, host, snapshot, disk, memory, resumeAndRead } = await pausedWithData(client);
  const { id } = sandbox;
  const bucket = bucketOf(rig);
  const layers = [disk, disk, memory.layers].map((chain) => keys.layer(chain.at(-1).id));
  const key = random.pick([...layers, keys.manifest(snapshot.id), keys.vmmState(snapshot.id)]);
  const whole = await bucket.get(key);
  const damaged = Buffer.from(whole);
  damaged[random.between(0, whole.length - 1)] ^= 1 << random.between(0, 7);

  const readElsewhere = () => resumeAndRead(key);

  await checker.until('A drain', () => rig.call('POST', `/nodes/${host}/drain`));
  await bucket.put(key, damaged);
  // Memory that cannot be read ends a machine.
  model.machineKilled(id);
  const error = await readElsewhere().then(
    () => undefined,
    (failure) => failure,
  );
  if (error instanceof Violation) throw error;
  rig.note(`damage in ${key}: ${error ? `${error.message} ${error.stderr ?? ''}` : 'not read'}`);
  rig.count('damage', error ? 'reported' : 'not read');
  await bucket.put(key, whole);

  const isPaused = (await rig.get(`/sandboxes/${id}`).catch(() => undefined))?.state === 'paused';
  if (isPaused) await checker.until(`A resume of ${id} once the store was mended`, readElsewhere);
  await checker.until('An undrain', () => rig.call('DELETE', `/nodes/${host}/drain`));
  await kill(client, sandbox);
}
