// Runs in the lab: node in-lab.ts <report file>, with the daemon's path in BLOCKD.
import { writeFileSync } from 'node:fs';
import { release } from 'node:os';
import { inspect } from 'node:util';
import { DEVICE_CHECKS } from './devices.ts';
import { INTEGRITY_CHECKS } from './integrity.ts';
import { Rig } from './rig.ts';

/** Each check's failure, or null. */
const report: Record<string, string | null> = {};

console.log(`ublk on Linux ${release()}:`);
for (const [name, check] of Object.entries({ ...INTEGRITY_CHECKS, ...DEVICE_CHECKS })) {
  const start = performance.now();
  report[name] = await new Rig(String(process.env.BLOCKD), 'ublk').perform(check).then(() => null, inspect);
  console.log(`${report[name] ? 'FAILED' : 'ok    '} ${name} (${Math.round(performance.now() - start)} ms)`);
  if (report[name]) console.log(report[name]);
  writeFileSync(process.argv[2], JSON.stringify(report));
}
