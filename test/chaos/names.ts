// Snapshots under a name that is used again, and which of its versions a start may then get.
import { Sandbox } from 'e2b';
import { afterFailure, bear, write } from './calls.ts';
import { Violation } from './model.ts';
import { HOUR_MS } from './rig.ts';

/** Says whether the name's latest version is known to be durable. */
export async function noteDurability({ rig, model }, name) {
  const report = await rig.get(`/snapshots/${name.id}`).catch(() => undefined);
  const [latest] = name.versions;
  if (!report || !latest || latest.unsure) return false;
  if (report.fallback && !model.mayBeLost(latest)) {
    throw new Violation(`No fault explains this: ${report.fallback.message}`);
  }
  if (!report.fallback && report.durability === 'durable') latest.durableAt ??= Date.now();
  return latest.durableAt !== undefined;
}

/** Says whether it was acknowledged. A write comes first, so that each version differs from the last. */
export async function snapshotAs(client, sandbox, name) {
  if (!(await write(client, sandbox)) && !(await client.checker.settle(sandbox))) return false;
  await noteDurability(client, name);
  const [begunAt, [contents]] = [Date.now(), sandbox.contents];
  const result = await client.checker.attempt(`snapshot ${sandbox.id} as ${name.id}`, (options) =>
    Sandbox.createSnapshot(sandbox.id, { ...options, name: name.id }),
  );
  name.versions.unshift({ contents, begunAt, unsure: result.error !== undefined });
  if (result.error) await afterFailure(client, sandbox, result);
  return !result.error;
}

/** A name that has had a durable version must start, as an older one only if a fault explains that and the API says so. */
export async function createFromName(client, name) {
  const { rig, model, checker } = client;
  const contents = [];
  async function make(options) {
    const sdk = await Sandbox.create(name.id, { ...options, timeoutMs: HOUR_MS });
    // Only now, since a host may have been lost during the call.
    contents.push(...model.versionsOf(name).possible.map((version) => version.contents));
    return sdk;
  }
  let begunAt;
  const [sandbox] = await checker.until(`A start from ${name.id}`, async () => {
    begunAt = Date.now();
    const { born } = await bear(client, `create from ${name.id}`, { make, contents, mayFail: true });
    return (born.length > 0 || !model.versionsOf(name).isSafe) && born;
  });
  if (!sandbox) return;
  const isOlder = contents.indexOf(sandbox.contents[0]) > name.versions.findIndex(({ unsure }) => !unsure);
  if (sandbox.state === 'running' && isOlder && model.versionsOf(name).isSafe) {
    const { fallback } = await checker.until(`A report on ${name.id}`, () => rig.get(`/snapshots/${name.id}`));
    // A host that was lost may have returned with the latest.
    if (!fallback && !model.hasLostHostSince(begunAt)) throw new Violation(`${name.id} fell back in silence.`);
    rig.count('damage', 'fallback');
  }
  await noteDurability(client, name);
  sandbox.busy = false;
}
