// eval "$(node bin/aenv.js env)" && node examples/quickstart.mjs
import { Sandbox } from 'e2b';

// Without it, the SDK would call E2B's own service.
if (!process.env.E2B_API_URL) throw new Error('First run: eval "$(node bin/aenv.js env)"');

const sandbox = await Sandbox.create();
await sandbox.files.write('a.txt', 'hello');
const { pid } = await sandbox.commands.run('sleep 600', { background: true, timeoutMs: 0 });

await sandbox.pause(); // Its machine is gone: no CPU, no memory.
await sandbox.connect();
console.log((await sandbox.commands.run(`kill -0 ${pid} && echo the process still runs`)).stdout.trim());

// Each fork has the file and the process, and goes its own way.
for (const [number, fork] of (await sandbox.fork({ count: 2 })).entries()) {
  if (fork instanceof Error) throw fork;
  console.log((await fork.commands.run(`echo ' from fork ${number}' >> a.txt; cat a.txt`)).stdout.trim());
  await fork.kill();
}

// A snapshot outlives its sandbox, and starts any number of others.
const { snapshotId } = await sandbox.createSnapshot();
await sandbox.kill();
const copy = await Sandbox.create(snapshotId);
console.log(await copy.files.read('a.txt'), 'from the snapshot');
await copy.kill();
await Sandbox.deleteSnapshot(snapshotId);
