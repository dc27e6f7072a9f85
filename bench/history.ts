// What each operation adds to Temporal's histories and to the store, for sizing a fleet.
import { Sandbox } from 'e2b';
import { echo, NO_POOL } from './rig.ts';

export const HISTORY_ROW = {
  name: 'history',
  alone: true,
  settings: NO_POOL,
  async run(rig) {
    const { temporal } = rig.server;
    const workflows = new Set();
    async function totals() {
      await rig.settled();
      const query = "WorkflowType IN ('sandbox', 'persistSnapshot')";
      for await (const { workflowId } of temporal.workflow.list({ query })) workflows.add(workflowId);
      const all = await Promise.all([...workflows].map((id) => temporal.workflow.getHandle(id).describe()));
      const sum = (field) => all.reduce((total, description) => total + description[field], 0);
      return [sum('historyLength'), sum('historySize'), await rig.storedKiB()];
    }

    let sandbox;
    const operations = {
      create: async () => echo((sandbox = await Sandbox.create())),
      'set timeout': () => sandbox.setTimeout(600_000),
      pause: () => sandbox.pause(),
      resume: () => sandbox.connect(),
      snapshot: () => echo(sandbox).then(() => sandbox.createSnapshot()),
      'fork into 1': () => sandbox.fork({ count: 1 }),
      'fork into 11': () => sandbox.fork({ count: 11 }),
      kill: () => sandbox.kill(),
    };
    let before = await totals();
    for (const [name, operation] of Object.entries(operations)) {
      await operation();
      const after = await totals();
      const [events, bytes, stored] = after.map((total, index) => total - before[index]);
      console.error(`  ${name}: ${events} events, ${bytes} bytes of history, ${stored} KiB in the store`);
      before = after;
    }
    return [];
  },
};
