// One more client, whose sandboxes have the model's folder on a writable drive.
import { Sandbox } from 'e2b';
import { buildWithDrives, smallImage } from '../support/drives.ts';
import { bear, kill } from './calls.ts';
import { Contents, DISK } from './contents.ts';
import { Violation } from './model.ts';
import { OPERATIONS } from './operations.ts';
import { HOUR_MS } from './rig.ts';

const TEMPLATE = 'with-drives';
/** The others would hand its snapshots or forks to clients whose rollbacks need a machine without drives. */
const OWN = ['write', 'append', 'run', 'diff', 'pause', 'pause-disk', 'ask-durability', 'connect'];
const TURNS_PER_SANDBOX = 40;

/** Before the first fault. */
export async function buildDriveTemplate({ team }) {
  const { status, reason } = await buildWithDrives(team, TEMPLATE, {
    fromTemplate: 'base',
    size: { cpuCount: 1, memoryMB: 256 },
    drives: [
      { driveID: 'home', image: smallImage(), readOnly: false, mountPath: DISK, subPath: 'open', diskSizeMB: 1024 },
      { driveID: 'data', image: smallImage() },
    ],
  });
  if (status !== 'ready') throw new Violation(`The template with drives was not built: ${reason?.message}`);
}

/** Has one sandbox at a time to itself, every other one with checkpoints. `rest` is awaited after each operation. */
export async function useDrives(client, { goesOn, rest }) {
  const { rig, random } = client;
  for (let checkpoints = true; goesOn(); checkpoints = !checkpoints) {
    const metadata = { 'aenv.checkpoints': String(checkpoints) };
    const make = (options) => Sandbox.create(TEMPLATE, { ...options, metadata, timeoutMs: HOUR_MS });
    const [sandbox] = (await bear(client, `create from ${TEMPLATE}`, { make, contents: new Contents(), checkpoints }))
      .born;
    for (let turn = 0; sandbox && turn < TURNS_PER_SANDBOX && goesOn(); turn++) {
      const name = random.pick(OWN.filter((each) => OPERATIONS[each].on.includes(sandbox.state)));
      if (!name) break;
      await OPERATIONS[name].run(client, sandbox);
      rig.count('onDrives', name);
      await rest();
    }
    if (sandbox && sandbox.state !== 'ended' && (await client.checker.settle(sandbox))) await kill(client, sandbox);
    await rest();
  }
}
