// What stands for the internet: a namespace of the test's own with web servers in it, and a resolver on loopback.
import { createSocket } from 'node:dgram';
import { once } from 'node:events';
import { execa } from 'execa';

export const PUBLIC = '203.0.113.2';
export const OTHER_PUBLIC = '198.51.100.2';
export const PRIVATE = '192.168.77.2';
/** Private too, for the operator to allow. */
export const ALLOWED = '192.168.78.2';
/** The host's end of the link to `PUBLIC`. */
export const HOST = '203.0.113.1';
/** Has servers only once `startModelApi` has been called. */
export const MODEL = '192.0.2.2';

const ADDRESS_OF = {
  model: MODEL,
  other: OTHER_PUBLIC,
  private: PRIVATE,
  allowed: ALLOWED,
  host: HOST,
  loopback: '127.0.0.1',
};

/**
 * Answers with the client's address, or at /self with its own. /hold sends a line and then nothing until /release, and
 * /datagrams counts what has come to UDP port 8080.
 */
const SERVE = `
  const held = [];
  let datagrams = 0;
  require('dgram').createSocket('udp4', () => datagrams++).bind(8080);
  const serve = (req, res) => {
    if (req.url === '/datagrams') return res.end(String(datagrams));
    if (req.url === '/hold') return held.push(res), res.write('held\\n');
    if (req.url === '/release') for (const other of held.splice(0)) other.end('released');
    res.end(req.url === '/self' ? req.socket.localAddress : req.socket.remoteAddress);
  };
  const { PEM } = process.env;
  require('http').createServer(serve).listen(8080, '0.0.0.0');
  require('https').createServer({ key: PEM, cert: PEM }, serve).listen(443, '0.0.0.0');
  require('http').createServer(serve).listen(80, '0.0.0.0', () => console.log('ready'))`;

export const batch = (commands, prefix = []) => {
  const [file, ...args] = [...prefix, 'ip', '-batch', '-'];
  return execa(file, args, { input: commands.join('\n') });
};

/** `addressOf` is given a name's first label. By default that picks from `ADDRESS_OF`, and any other gets `PUBLIC`. */
export async function startResolver(addressOf = (label) => ADDRESS_OF[label] ?? PUBLIC, port = 0, host = '127.0.0.1') {
  const resolver = createSocket('udp4').on('message', (query, peer) => {
    const question = query.subarray(12, query.indexOf(0, 12) + 5);
    const address = addressOf(question.toString('latin1', 1, 1 + question[0]));
    const isA = question.readUInt16BE(question.length - 4) === 1;
    const header = [query[0], query[1], 0x81, 0x80, 0, 1, 0, Number(isA), 0, 0, 0, 0];
    const record = isA ? [0xc0, 12, 0, 1, 0, 1, 0, 0, 0, 9, 0, 4, ...address.split('.').map(Number)] : [];
    resolver.send(Buffer.from([...header, ...question, ...record]), peer.port, peer.address);
  });
  await once(resolver.bind(port, host), 'listening');
  return resolver;
}

/** Call it only in a namespace with no route out. `pem` is a key with its self-signed certificate. */
export async function startOutside() {
  const request = 'req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test -keyout - -out -';
  const { stdout: pem } = await execa('openssl', request.split(' '));
  const resolver = await startResolver();
  let queries = 0;
  resolver.on('message', () => queries++);
  const servers = execa('unshare', ['--net', process.execPath, '-e', SERVE], { reject: false, env: { PEM: pem } });
  await once(servers.stdout, 'data');
  const links = (device, last) => [
    `link set ${device} up`,
    ...[PUBLIC, OTHER_PUBLIC, PRIVATE, ALLOWED].map((at) => `address add ${at.slice(0, -1)}${last}/24 dev ${device}`),
  ];
  await batch([`link add outside type veth peer inside netns ${servers.pid}`, ...links('outside', 1)]);
  await batch(links('inside', 2), ['nsenter', `--net=/proc/${servers.pid}/ns/net`]);
  return {
    pem,
    pid: servers.pid,
    /** How many the resolver has had. */
    get queries() {
      return queries;
    },
    resolver: `127.0.0.1:${resolver.address().port}`,
    async stop() {
      resolver.close();
      await batch(['link delete outside']);
      servers.kill();
      await servers;
    },
  };
}
