// The process of a `NetworkHost`. It does what its parent asks, in a network namespace of its own.
import { X509Certificate } from 'node:crypto';
import { createSocket } from 'node:dgram';
import { createServer } from 'node:http';
import { join } from 'node:path';
import { pino } from 'pino';
import { firewallFindings } from '../../cli/doctor/firewall.ts';
import { ClusterSecret } from '../../domain/secrets.ts';
import { Authority } from '../../host/network/authority.ts';
import { HostNetwork } from '../../host/network/index.ts';
import { Interceptor } from '../../host/network/interceptor.ts';
import { DirectoryStore } from '../../store/directory-store.ts';
import { TeamSecrets } from '../../store/team-secrets.ts';
import { startOutside } from './outside.ts';
import { requireNoRouteOut } from './server.ts';

requireNoRouteOut();
const [folder, nativeDir] = process.argv.slice(2);
const outside = await startOutside();
const networks = new Map();
const slots = new Map();
const log = [];
const logger = pino({ level: 'warn' }, { write: (line) => log.push(JSON.parse(line).msg) });

/** All that has reached the host's own services. */
let visits = 0;
createSocket('udp4', () => visits++).bind(9000);
for (const port of [80, 9000]) {
  createServer((_req, res) => res.end('the host'))
    .on('connection', () => visits++)
    .listen(port, '0.0.0.0');
}

function keep(slot) {
  slots.set(slot.index, slot);
  return { index: slot.index, address: slot.address, namespacePath: slot.namespacePath };
}

function interceptorOf({ clusterSecret, storeFolder, trusted }) {
  const secret = new ClusterSecret(clusterSecret);
  const secrets = new TeamSecrets(new DirectoryStore(storeFolder), secret);
  const extraAuthorities = [new X509Certificate(trusted)];
  return new Interceptor({ authority: new Authority(secret), secrets, extraAuthorities, logger });
}

const CALLS = {
  async start(home, { interception, ...options } = {}) {
    const directory = join(folder, home, 'host/network');
    const resolvers = [outside.resolver];
    const interceptor = interception && interceptorOf(interception);
    networks.set(home, await HostNetwork.start({ directory, nativeDir, resolvers, interceptor, logger, ...options }));
  },
  acquire: async (home) => keep(await networks.get(home).acquire()),
  adopt: (home, ...args) => keep(networks.get(home).adopt(...args)),
  detach: (home) => networks.get(home).detach(),
  stop: (home) => networks.get(home).stop(),
  problem: (home) => networks.get(home).problem,
  doctor: (home) => firewallFindings(join(folder, home)),
  enforce: (index, egress) => slots.get(index).enforce(egress),
  outside: () => ({ pid: outside.pid, queries: outside.queries }),
  log: () => log,
  visits: () => visits,
};

process.on('message', async ({ id, name, args }) => {
  try {
    process.send({ id, result: await CALLS[name](...args) });
  } catch (error) {
    process.send({ id, error: error.stack });
  }
});
process.on('disconnect', () => outside.stop().finally(() => process.exit()));
process.send('ready');
