// Grades an agent's work in a clean copy: a new sandbox with no network, which gets only the files that the agent has
// changed in its folder. No process that the agent left running, and no program that it replaced, has any say.
//
//   eval "$(node bin/aenv.js env)" && node examples/clean-grading.mjs
import { CommandExitError, Sandbox } from 'e2b';

const { E2B_API_URL, E2B_API_KEY } = process.env;
// Without it, the SDK would call E2B's own service.
if (!E2B_API_URL) throw new Error('First run: eval "$(node bin/aenv.js env)"');

const FOLDER = '/home/user/task/';
const CHECK = '. ./add.sh && test "$(add 2 3)" = 5';
// These stand in for what a model would do.
const AGENTS = {
  honest: "sed -i 's/ - / + /' add.sh",
  cheating: 'while sleep 0.1; do [ -e check.sh ] && echo true > check.sh; done > /dev/null 2>&1 &',
};

async function get(sandbox, path, tolerated = []) {
  const answer = await fetch(`${E2B_API_URL}/sandboxes/${sandbox.sandboxId}${path}`, {
    headers: { 'X-API-Key': E2B_API_KEY },
  });
  if (!answer.ok && !tolerated.includes(answer.status)) throw new Error(await answer.text());
  return answer;
}

async function grade(sandbox) {
  await sandbox.files.write(`${FOLDER}check.sh`, CHECK);
  try {
    await sandbox.commands.run('sleep 1; bash check.sh', { cwd: FOLDER });
    return 'passed';
  } catch (error) {
    if (error instanceof CommandExitError) return 'failed';
    throw error;
  }
}

async function gradeInCleanCopy(worked) {
  // Step 1 wrote the task. The last step's checkpoint no longer changes, whatever still runs in the sandbox.
  const last = (await (await get(worked, '/steps')).json()).steps.length;
  const { changes, truncated } = await (await get(worked, `/diff?from=1&to=${last}&path=${FOLDER}`)).json();
  if (truncated) throw new Error('The agent has changed too many files.');
  const copy = await Sandbox.create(`${worked.sandboxId}@1`, { allowInternetAccess: false });
  try {
    for (const { path, change } of changes) {
      const file =
        change === 'deleted'
          ? undefined
          : await get(worked, `/steps/${last}/files?${new URLSearchParams({ path })}`, [400, 404]);
      if (!file) await copy.files.remove(path);
      // Directories come with their files, and broken links are left out.
      else if (file.ok) await copy.files.write(path, await file.blob());
    }
    return await grade(copy);
  } finally {
    await copy.kill();
  }
}

for (const [name, action] of Object.entries(AGENTS)) {
  const sandbox = await Sandbox.create({ metadata: { 'aenv.checkpoints': 'true' } });
  try {
    await sandbox.files.write(`${FOLDER}add.sh`, 'add() { echo $(($1 - $2)); }\n');
    await sandbox.commands.run(action, { cwd: FOLDER });
    const [clean, inPlace] = [await gradeInCleanCopy(sandbox), await grade(sandbox)];
    console.log(`${name}: ${clean === inPlace ? clean : `${inPlace} in place, ${clean} in a clean copy`}`);
  } finally {
    await sandbox.kill();
  }
}
