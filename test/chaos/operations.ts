// What the clients do. An operation with `on` gets a sandbox in one of those states to itself.
import { Sandbox, Template } from 'e2b';
import { afterFailure, bear, createFrom, kill, pause, write } from './calls.ts';
import { Contents, DISK } from './contents.ts';
import { exportSnapshot } from './exports.ts';
import { Violation } from './model.ts';
import { createFromName, snapshotAs } from './names.ts';
import { HOUR_MS } from './rig.ts';
import { rotateSecret, RULES } from './team.ts';
import { useVolume } from './volume.ts';

const POPULATION = { least: 6, most: 12 };
const MAX_SNAPSHOTS = 4;
const [RUNNING, PAUSED, EITHER] = [['running'], ['paused'], ['running', 'paused']];

const hasRoom = ({ model }) => model.living().length + model.births.size < POPULATION.most;
const hasSnapshots = ({ model }) => model.snapshots.length > 0;

function release({ born }) {
  for (const sandbox of born) sandbox.busy = false;
}

async function withSnapshot({ model, random }, work) {
  const snapshot = random.pick(model.snapshots);
  snapshot.users++;
  await work(snapshot).finally(() => snapshot.users--);
}

async function keepSnapshot({ rig, model, checker }, snapshot) {
  model.snapshots.push({ ...snapshot, users: 0 });
  const oldest = model.snapshots.findIndex(({ users }) => users === 0);
  if (model.snapshots.length > MAX_SNAPSHOTS) {
    const [{ id }] = model.snapshots.splice(oldest, 1);
    await checker.attempt(`delete ${id}`, (options) => Sandbox.deleteSnapshot(id, options));
  }
  for (const kept of model.snapshots.filter(({ durableAt }) => !durableAt)) {
    const report = await rig.get(`/snapshots/${kept.id}`).catch(() => undefined);
    if (report?.durability === 'durable') kept.durableAt = Date.now();
  }
}

async function withName({ model, random }, work) {
  const name = model.claimName(random);
  if (name) await work(name).finally(() => (name.busy = false));
}

const setTimeoutOf = ({ checker }, { id }, milliseconds) =>
  checker.attempt(`timeout ${id} ${milliseconds}`, (options) => Sandbox.setTimeout(id, milliseconds, options));

async function list({ rig, model, checker }) {
  const begunAt = Date.now();
  const before = model.living().map((sandbox) => ({ ...sandbox }));
  const { value: listed } = await checker.attempt('list', (options) => Sandbox.list(options).nextItems());
  if (!listed) return;
  await Promise.allSettled(model.births);
  for (const { id, state, busy, uses } of before) {
    const sandbox = model.sandboxes.get(id);
    const shown = listed.find(({ sandboxId }) => sandboxId === id)?.state;
    if (busy || sandbox.busy || sandbox.uses !== uses || shown === state) continue;
    sandbox.busy = true;
    const [hasEnded] = await checker.until(`The history of ${id}`, async () => [await checker.hasEnded(sandbox)]);
    if (!hasEnded) throw new Violation(`${id} is ${state}, and was listed as ${shown ?? 'gone'}.`);
    sandbox.busy = false;
  }
  for (const { sandboxId: id } of listed) {
    const known = model.sandboxes.get(id);
    if (known?.endedAt < begunAt) await checker.expectGone(id);
    if (known) continue;
    if (model.unclaimed-- === 0) throw new Violation(`${id} exists, and no call explains that.`);
    rig.note(`${id} was made by a call that got no answer`);
    await kill({ checker }, model.add({ sandboxId: id }, new Contents()));
  }
}

async function build(client) {
  const { rig, model, checker } = client;
  const [begunAt, path] = [Date.now(), `${DISK}/w${rig.serial++}`];
  const id = `built-${rig.serial}`;
  const recipe = Template().fromTemplate('base').runCmd(`touch ${path}`);
  const { value: started } = await checker.attempt(`build ${id}`, (options) =>
    Template.buildInBackground(recipe, id, { ...options, cpuCount: 1, memoryMB: 512 }),
  );
  if (!started) return;
  const ended = async () => {
    const progress = await Template.getBuildStatus(started, rig.sdkOptions(client.random));
    return ['ready', 'error'].includes(progress.status) && progress;
  };
  const { status, reason } = await checker.until(`The end of ${id}`, ended, { afterFaults: true });
  rig.note(`${id} is ${status} ${reason?.message ?? ''}`);
  if (status === 'ready') await keepSnapshot(client, { id, contents: new Contents([], [path]), begunAt });
  else if (!model.harmedSince(begunAt)) throw new Violation(`${id} failed, and no fault explains that.`);
}

/** Two lifecycle calls and a write at once, through any API servers. */
async function race(client, sandbox) {
  const { id } = sandbox;
  const calls = {
    pause: (options) => Sandbox.pause(id, options),
    connect: (options) => Sandbox.connect(id, { ...options, timeoutMs: HOUR_MS }),
    timeout: (options) => Sandbox.setTimeout(id, HOUR_MS, options),
    kill: (options) => Sandbox.kill(id, options),
  };
  const names = ['pause', client.random.pick(['pause', 'connect', 'connect', 'timeout', 'kill'])];
  Object.assign(sandbox, { state: 'unsure', mayBeKilled: names.includes('kill') });
  const attempts = names.map((name) => client.checker.attempt(`${name} ${id}, racing`, calls[name]));
  await Promise.all([...attempts, write(client, sandbox)]);
  await (sandbox.mayBeKilled ? kill(client, sandbox) : client.checker.settle(sandbox));
}

export const OPERATIONS = {
  create: {
    weight: 12,
    when: hasRoom,
    run: (client) => createFrom(client, undefined, { checkpoints: client.random.between(0, 2) === 0 }).then(release),
  },
  restore: {
    weight: 8,
    when: (client) => hasRoom(client) && hasSnapshots(client),
    run: (client) => withSnapshot(client, (snapshot) => createFrom(client, snapshot).then(release)),
  },
  write: {
    weight: 160,
    on: RUNNING,
    run: async (client, sandbox) => (await write(client, sandbox)) || client.checker.settle(sandbox),
  },
  append: {
    weight: 12,
    on: RUNNING,
    run: async (client, sandbox) =>
      (await write(client, sandbox, { byAppending: true })) || client.checker.settle(sandbox),
  },
  diff: {
    weight: 3,
    on: EITHER,
    async run({ rig, checker }, sandbox) {
      const { value } = await checker.attempt(`diff ${sandbox.id}`, () => rig.get(`/sandboxes/${sandbox.id}/diff`), {
        mayFail: true,
      });
      const written = sandbox.contents.flatMap(({ must, may }) => [...must, ...may]);
      const foreign = value?.changes.find(
        ({ path, change }) => /\/w\d+$/.test(path) && change === 'added' && !written.includes(path),
      );
      if (foreign) throw new Violation(`The diff of ${sandbox.id} has ${foreign.path}, which it does not.`);
    },
  },
  run: {
    weight: 20,
    on: RUNNING,
    async run({ checker, random }, sandbox) {
      // Past the guest's cache, from the layers themselves.
      const path = random.pick(sandbox.contents[0].withoutMemory().must);
      const command = path ? `sync && dd if=${path} iflag=direct bs=1M status=none` : 'sync';
      const { value, error } = await checker.attempt(`run ${sandbox.id}`, () => sandbox.sdk.commands.run(command));
      if (error?.exitCode > 0) throw new Violation(`\`${command}\` failed in ${sandbox.id}: ${error.stderr}`);
      if (error) await checker.settle(sandbox);
      else if (path) checker.expectText(sandbox, path, value.stdout);
    },
  },
  pause: { weight: 28, on: RUNNING, run: pause },
  'pause-disk': { weight: 1, on: RUNNING, run: (client, sandbox) => pause(client, sandbox, false) },
  'ask-durability': {
    weight: 12,
    on: PAUSED,
    async run({ rig }, sandbox) {
      const detail = await rig.get(`/sandboxes/${sandbox.id}`).catch(() => undefined);
      sandbox.isDurable ||= detail?.durability === 'durable';
    },
  },
  connect: { weight: 34, on: PAUSED, run: ({ checker }, sandbox) => checker.settle(sandbox) },
  snapshot: {
    weight: 8,
    on: RUNNING,
    async run(client, sandbox) {
      const [begunAt, [contents]] = [Date.now(), sandbox.contents];
      const result = await client.checker.attempt(`snapshot ${sandbox.id}`, (options) =>
        Sandbox.createSnapshot(sandbox.id, options),
      );
      if (result.error) await afterFailure(client, sandbox, result);
      else await keepSnapshot(client, { id: result.value.snapshotId, contents, begunAt });
    },
  },
  'snapshot-named': {
    weight: 6,
    on: RUNNING,
    run: (client, sandbox) => withName(client, (name) => snapshotAs(client, sandbox, name)),
  },
  'restore-named': {
    weight: 4,
    when: hasRoom,
    run: (client) => withName(client, async (name) => name.versions.length > 0 && createFromName(client, name)),
  },
  fork: {
    weight: 5,
    on: RUNNING,
    when: hasRoom,
    async run(client, sandbox) {
      const count = client.random.between(1, 3);
      const make = (options) => Sandbox.fork(sandbox.id, { ...options, count, timeoutMs: HOUR_MS });
      const result = await bear(client, `fork ${sandbox.id}`, {
        make,
        count,
        contents: sandbox.contents[0],
        checkpoints: sandbox.steps !== undefined,
      });
      release(result);
      if (result.error) await afterFailure(client, sandbox, result);
    },
  },
  rollback: {
    weight: 6,
    on: EITHER,
    when: hasSnapshots,
    run: (client, sandbox) =>
      withSnapshot(client, async (snapshot) => {
        const { rig, model, checker } = client;
        const body = { snapshotID: snapshot.id, timeout: HOUR_MS / 1000 };
        sandbox.isDurable = false;
        const call = () => rig.call('POST', `/sandboxes/${sandbox.id}/rollback`, body);
        const mayFail = model.mayBeLost(snapshot);
        const result = await checker.attempt(`rollback ${sandbox.id} ${snapshot.id}`, call, { mayFail });
        if (result.error) return afterFailure(client, sandbox, result, snapshot.contents);
        Object.assign(sandbox, { state: 'running', contents: [snapshot.contents] });
        await checker.settle(sandbox);
      }),
  },
  expire: {
    weight: 4,
    on: RUNNING,
    async run(client, sandbox) {
      sandbox.mayExpire = true;
      const result = await setTimeoutOf(client, sandbox, 1000 * client.random.between(1, 8));
      if (result.error) await afterFailure(client, sandbox, {});
      else sandbox.state = 'expiring';
    },
  },
  extend: {
    weight: 10,
    on: RUNNING,
    async run(client, sandbox) {
      sandbox.mayExpire = true;
      const short = await setTimeoutOf(client, sandbox, 1000 * client.random.between(1, 3));
      if (short.error || (await setTimeoutOf(client, sandbox, HOUR_MS)).error) await afterFailure(client, sandbox, {});
      else sandbox.mayExpire = false;
    },
  },
  policy: {
    weight: 4,
    on: RUNNING,
    async run(client, sandbox) {
      const policy = {
        denyOut: [`192.0.2.${client.random.between(1, 254)}`],
        rules: client.random.pick([RULES, undefined]),
      };
      const result = await client.checker.attempt(`policy ${sandbox.id}`, () => sandbox.sdk.updateNetwork(policy));
      if (result.error) await afterFailure(client, sandbox, result);
    },
  },
  volume: { weight: 30, on: RUNNING, run: useVolume },
  kill: { weight: 20, on: EITHER, when: ({ model }) => model.living().length > POPULATION.least, run: kill },
  race: { weight: 8, on: RUNNING, run: race },
  list: { weight: 6, run: list },
  export: {
    weight: 1,
    when: (client) => hasSnapshots(client) && !client.model.isExporting,
    async run(client) {
      client.model.isExporting = true;
      await withSnapshot(client, (snapshot) => exportSnapshot(client, snapshot));
      client.model.isExporting = false;
    },
  },
  'rotate-secret': { weight: 3, run: rotateSecret },
  build: {
    weight: 1,
    when: ({ model }) => model.builds === 0,
    async run(client) {
      client.model.builds++;
      await build(client);
      client.model.builds--;
    },
  },
};

/** Says whether the operation could be done now. */
export async function perform(client, name) {
  const { on, when = () => true, run } = OPERATIONS[name];
  if (!when(client)) return false;
  const sandbox = on && client.model.claim(client.random, on);
  if (on && !sandbox) return false;
  await run(client, sandbox);
  if (sandbox) Object.assign(sandbox, { busy: false, uses: (sandbox.uses ?? 0) + 1 });
  client.rig.count('operations', name);
  return true;
}
