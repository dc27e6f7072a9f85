// A user's program, with nothing but the variables that `aenv env` printed. It prints a running sandbox's id and token.
import { Sandbox } from 'e2b';

const sandbox = await Sandbox.create({ envs: { PASSWORD: process.argv[2] }, timeoutMs: 900_000 });
await sandbox.files.write('echo.py', process.argv[3]);
await sandbox.pause();
await sandbox.connect({ timeoutMs: 900_000 });
const { stdout } = await sandbox.commands.run('python3 echo.py >/dev/null 2>&1 & echo $PASSWORD', { timeoutMs: 0 });
const signedUrl = await sandbox.downloadUrl('echo.py');
console.log(JSON.stringify({ id: sandbox.sandboxId, stdout, signedUrl, token: sandbox.envdAccessToken }));
