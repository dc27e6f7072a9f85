// A search over an agent's actions. Each branch starts from the checkpoint of an earlier step, so nothing is run twice,
// and no sandbox has to stay open to be branched from.
//
//   eval "$(node bin/aenv.js env)" && node examples/tree-search.mjs
import { Sandbox } from 'e2b';

const { E2B_API_URL, E2B_API_KEY } = process.env;
// Without it, the SDK would call E2B's own service.
if (!E2B_API_URL) throw new Error('First run: eval "$(node bin/aenv.js env)"');

// These stand in for what a model would sample. The task is to turn the number in a file from 2 into 10.
const ACTIONS = { double: '* 2', increment: '+ 1' };
const GOAL = 10;
const BEAM = 3;

/** Runs a command in a new sandbox, and returns its output with the name of the checkpoint after it. */
async function step(from, command) {
  const sandbox = await Sandbox.create(from, { metadata: { 'aenv.checkpoints': 'true' } });
  try {
    const { stdout } = await sandbox.commands.run(command);
    const answer = await fetch(`${E2B_API_URL}/sandboxes/${sandbox.sandboxId}/steps`, {
      headers: { 'X-API-Key': E2B_API_KEY },
    });
    const { steps } = await answer.json();
    return { value: Number(stdout), checkpoint: steps.at(-1).checkpoint };
  } finally {
    await sandbox.kill();
  }
}

let frontier = [{ ...(await step('base', 'echo 2 | tee number')), path: [] }];
while (frontier[0].value !== GOAL) {
  const branches = frontier.flatMap(({ checkpoint, path }) =>
    Object.entries(ACTIONS).map(async ([name, operation]) => ({
      ...(await step(checkpoint, `echo $(($(cat number) ${operation})) > next && mv next number && cat number`)),
      path: [...path, name],
    })),
  );
  const distance = ({ value }) => (value > GOAL ? Infinity : GOAL - value);
  frontier = (await Promise.all(branches)).sort((a, b) => distance(a) - distance(b)).slice(0, BEAM);
  for (const { path, value, checkpoint } of frontier) console.log(`${checkpoint}: ${path.join(', ')} gives ${value}`);
}
console.log(`solved by: ${frontier[0].path.join(', ')}`);
