// A user's program, which finds the server by E2B_DOMAIN alone. by-domain.py takes the same arguments.
import { deepEqual, equal, match, rejects } from 'node:assert/strict';
import { Sandbox, SandboxNotFoundError, Template, Volume, waitForPort } from 'e2b';

match(process.env.E2B_DOMAIN, /\.(test|localhost)(:\d+)?$/);
deepEqual([process.env.E2B_API_URL, process.env.E2B_SANDBOX_URL], [undefined, undefined]);

const textAt = async (url) => (await fetch(url)).text();

const ACTIONS = {
  async create() {
    const sandbox = await Sandbox.create({ timeoutMs: 900_000 });
    await sandbox.files.write('mine', sandbox.sandboxId);
    return sandbox.sandboxId;
  },

  /** The other team's sandbox is as one that does not exist. */
  async share(own, other) {
    const listed = (await Sandbox.list().nextItems()).map(({ sandboxId }) => sandboxId);
    deepEqual(listed, [own]);
    await rejects(Sandbox.connect(other), SandboxNotFoundError);
    equal(await Sandbox.kill(other), false);
    equal((await (await Sandbox.connect(own)).commands.run('cat /home/user/mine')).stdout, own);
  },

  async transfer(id) {
    const sandbox = await Sandbox.connect(id);
    const url = await sandbox.uploadUrl('signed');
    equal(new URL(url).host, `49983-${id}.${process.env.E2B_DOMAIN}`);
    const body = new FormData();
    body.append('file', new Blob(['uploaded']), 'signed');
    equal((await fetch(url, { method: 'POST', body })).status, 200);
    equal(await textAt(await sandbox.downloadUrl('signed')), 'uploaded');
    equal(await sandbox.files.read('signed'), 'uploaded');
  },

  async volume() {
    const volume = await Volume.create('by-domain');
    await volume.writeFile('/file', 'text');
    equal(await (await Volume.connect(volume.volumeId)).readFile('/file'), 'text');
    equal(await Volume.destroy(volume.volumeId), true);
  },

  /** The current folder has `index.html`. */
  async build(name) {
    const template = Template({ fileContextPath: process.cwd() })
      .fromImage('busybox:1')
      .copy('index.html', '/site/')
      .setStartCmd('httpd -f -p 8080 -h /site', waitForPort(8080));
    await Template.build(template, name, { cpuCount: 1, memoryMB: 256 });
    const sandbox = await Sandbox.create(name);
    const page = await textAt(`https://${sandbox.getHost(8080)}`);
    await sandbox.kill();
    return page;
  },

  async run(id, client) {
    const sandbox = await (await import(client)).Sandbox.connect(id, { requestTimeoutMs: 240_000 });
    return (await sandbox.runCode('6 * 7', { timeoutMs: 240_000 })).text;
  },
};

const [action, ...args] = process.argv.slice(2);
console.log((await ACTIONS[action](...args)) ?? 'done');
