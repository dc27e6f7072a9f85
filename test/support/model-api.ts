// A mock of a model's API, and SOCKS5 proxies, at `MODEL` in a namespace of the test's own.
import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { join } from 'node:path';
import pLimit from 'p-limit';
import { Certificates } from './certificates.ts';
import { batch, MODEL } from './outside.ts';

export const PROXY_LOGIN = { username: 'tenant', password: 'the-password-of-the-proxy' };
export const PROXY = { open: `${MODEL}:1080`, withLogin: `${MODEL}:1081`, withTls: 'model.test:1082' };
/** Its server sends `greeting;`, and after a client's last byte `got <those bytes>`. So does any port behind a proxy. */
export const GREETER_PORT = 7000;

const NAMES = ['model.test', 'model.plain.test', 'model.a.wild.test', 'model.b.wild.test'];

/** Links it to the namespace of `hostPid`, which must have no route out. Its certificate is from `authority`. */
export async function startModelApi(hostPid = process.pid) {
  const certificates = new Certificates();
  const authority = certificates.make('authority');
  const { pem } = certificates.make('model', { issuer: authority, names: NAMES.map((name) => `DNS:${name}`).join() });
  const main = join(import.meta.dirname, 'model-api-main.ts');
  const child = spawn('unshare', ['--net', process.execPath, main], { stdio: ['ignore', 'inherit', 'inherit', 'ipc'] });
  const exited = once(child, 'exit');
  const inTurn = pLimit(1);
  const call = (message) => inTurn(async () => (child.send(message), (await once(child, 'message'))[0]));
  await call({ identity: pem, login: PROXY_LOGIN });

  const within = (pid) => ['nsenter', `--net=/proc/${pid}/ns/net`];
  const up = (device, last) => [`link set ${device} up`, `address add ${MODEL.slice(0, -1)}${last}/24 dev ${device}`];
  await batch([`link add models type veth peer inside netns ${child.pid}`, ...up('models', 1)], within(hostPid));
  await batch(['link set lo up', ...up('inside', 2)], within(child.pid));
  return {
    authority,
    /** One of the `CALLS` of model-api-main.ts. */
    call,
    requests: async () => (await call('seen')).requests,
    tunnels: async () => (await call('seen')).tunnels,
    async stop() {
      child.disconnect();
      await exited;
      certificates.remove();
    },
  };
}
