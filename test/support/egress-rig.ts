// A host's network with a mock model API outside it, and a guest whose connections the test's own process makes.
import { once } from 'node:events';
import { mkdtempSync, rmSync } from 'node:fs';
import { request } from 'node:http';
import { connect as connectHttp2 } from 'node:http2';
import { connect } from 'node:net';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { text } from 'node:stream/consumers';
import { connect as connectTls } from 'node:tls';
import { onTestFinished } from 'vitest';
import { ClusterSecret } from '../../domain/secrets.ts';
import { Authority } from '../../host/network/authority.ts';
import { DirectoryStore } from '../../store/directory-store.ts';
import { TeamSecrets } from '../../store/team-secrets.ts';
import { startModelApi } from './model-api.ts';
import { Namespace, NetworkHost } from './network-host.ts';
import { MODEL } from './outside.ts';

const CLUSTER_SECRET = 'the cluster secret of this test';

/** Reads options as JSON from each client, connects with them, answers a byte, and then relays. */
const DOOR = `
  const net = require('net');
  net.createServer({ allowHalfOpen: true }, (client) => client.on('error', () => {}).once('data', (options) => {
    const server = net.connect({ ...JSON.parse(options), allowHalfOpen: true, noDelay: true }, () => {
      client.write('.');
      client.pipe(server).pipe(client);
    });
    server.on('error', () => client.destroy());
    client.on('close', () => client.readableEnded && server.writableEnded || server.destroy());
  })).listen(process.argv[1], console.log)`;

/** All that a socket gives until it closes, however it does. */
export async function received(socket) {
  let all = '';
  socket.on('data', (chunk) => (all += chunk)).on('error', () => {});
  if (!socket.closed) await new Promise((resolve) => socket.once('close', resolve).once('end', resolve));
  return all;
}

/** It lasts until the test ends. */
export async function egressRig(options = {}) {
  const folder = mkdtempSync(join(tmpdir(), 'aenv-egress-'));
  onTestFinished(() => rmSync(folder, { recursive: true }));
  const host = await NetworkHost.create();
  const model = await startModelApi(host.pid);
  onTestFinished(() => model.stop());
  const storeFolder = join(folder, 'store');
  const interception = { clusterSecret: CLUSTER_SECRET, storeFolder, trusted: model.authority.pem.cert };
  await host.call('start', 'home', { ...options, interception });
  const guest = await host.addGuest('home');
  const door = join(folder, 'door');
  await Namespace.of(['nsenter', `--net=/proc/${guest.pid}/ns/net`, process.execPath, '-e', DOOR, door]);
  // Of another process than the host's, as after a move.
  const secret = new ClusterSecret(CLUSTER_SECRET);
  const authority = new Authority(secret);

  /** A connection from the guest. */
  async function dial(to) {
    const socket = connect({ path: door, allowHalfOpen: true }).on('error', () => {});
    onTestFinished(() => socket.destroy());
    socket.write(JSON.stringify({ host: MODEL, port: 443, ...to }));
    await once(socket, 'readable');
    if (!socket.read(1)) throw new Error('refused');
    return socket;
  }

  /** It trusts only the host, unless `ca` says otherwise. */
  async function handshake(servername, { to, ...others } = {}) {
    const socket = connectTls({ socket: await dial(to), servername, ca: authority.certificate, ...others });
    await once(socket, 'secureConnect');
    return Object.assign(
      socket.on('error', () => {}),
      { allowHalfOpen: false },
    );
  }

  /** `open` begins a request on one connection, and gives its writable `body` and the promise of its `answer`. */
  async function client(protocol, name, how) {
    const socket = await handshake(name, { ...how, ALPNProtocols: [protocol] });
    const session = protocol === 'h2' && connectHttp2(`https://${name}`, { createConnection: () => socket });
    if (session) session.on('error', () => {});

    function open(path, { method = 'GET', host = name, headers } = {}) {
      if (session) {
        const body = session.request({ ':method': method, ':path': path, ':authority': host, ...headers });
        const answer = once(body, 'response').then(([given]) => ({ status: given[':status'], headers: given, body }));
        return { body, answer };
      }
      const all = { Host: host, Connection: 'keep-alive', ...headers };
      const body = request({ method, path, headers: all, createConnection: () => socket });
      const answer = once(body, 'response').then(([got]) => ({
        status: got.statusCode,
        headers: got.headers,
        body: got,
      }));
      return { body: body.on('error', () => {}), answer };
    }

    async function send(path, { content, ...others } = {}) {
      const { body, answer } = open(path, others);
      body.end(content);
      const { status, headers, body: stream } = await answer;
      return { status, headers, text: await text(stream) };
    }
    return { socket, session, open, send };
  }

  return {
    host,
    guest,
    model,
    authority,
    storeFolder,
    secrets: new TeamSecrets(new DirectoryStore(storeFolder), secret),
    enforce: (egress) => host.call('enforce', guest.slot.index, egress),
    dial,
    handshake,
    client,
  };
}
