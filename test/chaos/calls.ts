// The calls that operations and faults are made of. Each tells the model what its answer implies.
import { Sandbox } from 'e2b';
import { Contents, DISK, MEMORY, textOf } from './contents.ts';
import { Violation } from './model.ts';
import { HOUR_MS } from './rig.ts';
import { VOLUME_MOUNTS } from './volume.ts';

const MAX_ARGUMENT_BYTES = 100_000;

/** After a failure that is not final, the call may have happened or may yet. `perhaps` is what it then holds. */
export async function afterFailure({ checker }, sandbox, { isFinal }, ...perhaps) {
  if (!isFinal) Object.assign(sandbox, { state: 'unsure', contents: [...sandbox.contents, ...perhaps] });
  await checker.settle(sandbox);
}

/** `make` gives up to `count` new sandboxes, which must hold `contents`. They are checked, and stay the caller's. */
export async function bear({ model, checker }, what, { make, contents, count = 1, mayFail, checkpoints }) {
  const birth = checker.attempt(what, make, { mayFail }).then(({ value, ...failure }) => {
    const made = [value].flat().filter((sdk) => sdk instanceof Sandbox);
    model.unclaimed += count - made.length;
    return { born: made.map((sdk) => model.add(sdk, contents, { checkpoints })), ...failure };
  });
  model.births.add(birth);
  const result = await birth.finally(() => model.births.delete(birth));
  await Promise.all(result.born.map((sandbox) => checker.settle(sandbox)));
  return result;
}

export function createFrom(client, snapshot, { checkpoints = false } = {}) {
  const volumeMounts = client.random.pick([VOLUME_MOUNTS, undefined]);
  const { id = 'base', contents = new Contents() } = snapshot ?? {};
  const metadata = { 'aenv.checkpoints': String(checkpoints) };
  const make = (options) => Sandbox.create(id, { ...options, metadata, volumeMounts, timeoutMs: HOUR_MS });
  const mayFail = snapshot && client.model.mayBeLost(snapshot);
  return bear(client, `create from ${id}`, { make, contents, mayFail, checkpoints });
}

/** Says whether it was acknowledged. `byAppending` runs a command that must not run twice. */
export async function write({ rig, checker, random }, sandbox, { byAppending = false } = {}) {
  let path;
  do path = `${random.pick([DISK, DISK, MEMORY])}/w${rig.serial++}`;
  while (byAppending && textOf(path).length > MAX_ARGUMENT_BYTES);
  const { commands, files } = sandbox.sdk;
  const { error } = await checker.attempt(`write ${sandbox.id} ${path}`, () =>
    byAppending ? commands.run(`>> ${path} printf ${textOf(path)}`) : files.write(path, textOf(path)),
  );
  if (!error) sandbox.steps?.push(path);
  sandbox.contents = sandbox.contents.map((contents) => (error ? contents.perhapsWith(path) : contents.with(path)));
  return !error;
}

export async function pause(client, sandbox, keepMemory = true) {
  const { rig, checker } = client;
  const after = keepMemory ? sandbox.contents[0] : sandbox.contents[0].withoutMemory();
  const result = await checker.attempt(`pause ${sandbox.id}${keepMemory ? '' : ' without memory'}`, (options) =>
    Sandbox.pause(sandbox.id, { ...options, mode: keepMemory ? 'full' : 'filesystem' }),
  );
  if (result.error) return afterFailure(client, sandbox, result, after);
  // A pause that is lost with its host gives way to the last checkpoint, which has its memory.
  Object.assign(sandbox, { state: 'paused', contents: sandbox.steps ? [after, ...sandbox.contents] : [after] });
  await checker.checkMachines(sandbox);
  const detail = await rig.get(`/sandboxes/${sandbox.id}`).catch(() => undefined);
  if (detail?.state === 'running') throw new Violation(`${sandbox.id} is shown as running after its pause.`);
}

export async function kill({ checker }, sandbox) {
  if (sandbox.steps && !sandbox.mayBeKilled)
    await checker.until(`The record of ${sandbox.id}`, () => checker.checkRecord(sandbox));
  Object.assign(sandbox, { mayBeKilled: true, isDurable: false });
  await checker.until(`The kill of ${sandbox.id}`, async () => {
    const { error } = await checker.attempt(`kill ${sandbox.id}`, (options) => Sandbox.kill(sandbox.id, options));
    return !error;
  });
  const isClosed = await checker.until('Its history', async () => [await checker.hasEnded(sandbox)]);
  if (!isClosed[0]) throw new Violation(`${sandbox.id} has not ended after its kill.`);
  await checker.checkMachines(sandbox);
}
