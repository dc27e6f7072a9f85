import { once } from 'node:events';
import { createServer } from 'node:http';
import { posix } from 'node:path';
import { Duplex, PassThrough } from 'node:stream';
import { text } from 'node:stream/consumers';
import { setTimeout as sleep } from 'node:timers/promises';
import { ByteQueue, costOf, encodeHeader, GREETING, Kind } from '../../../host/agent/frames.ts';

export const CLOSED_PORT = 9999;

const HEADER_BYTES = encodeHeader(Kind.open, 0, 0).length;
const PIECE_BYTES = 32 << 10;
const CHANNELS = { stdout: 1, stderr: 2 };
const IDLE = { cpuCount: 1, cpuBusyMs: 0, memUsed: 1, memTotal: 2, memCache: 0, diskUsed: 1, diskTotal: 2 };

const pathOf = ({ path }) => posix.resolve('/home/user', path);
const failure = (code, message) => Object.assign(new Error(message), { agentCode: code });

/** The frames that a host sends to an agent. */
async function* framesOf(socket) {
  const bytes = new ByteQueue();
  let greeted, header;
  for await (const chunk of socket) {
    bytes.push(chunk);
    if (!(greeted ??= bytes.take(GREETING.length))) continue;
    while ((header ??= bytes.take(HEADER_BYTES))) {
      const payload = bytes.take(header.readUInt32BE(6));
      if (!payload) break;
      yield { kind: header.readUInt8(0), id: header.readUInt32BE(2), payload };
      header = undefined;
    }
  }
}

/** One request and its streams. */
class Call {
  input = new PassThrough();

  constructor(socket, id) {
    this.socket = socket;
    this.id = id;
  }

  send(kind, payload = '', channel = 0) {
    const header = encodeHeader(kind, this.id, Buffer.byteLength(payload));
    header.writeUInt8(channel, 1);
    this.socket.write(Buffer.concat([header, Buffer.from(payload)]));
  }

  message(value) {
    this.send(Kind.message, JSON.stringify(value));
  }

  receive(payload) {
    const amount = Buffer.alloc(4);
    amount.writeUInt32BE(costOf(payload));
    this.send(Kind.acknowledge, amount);
    this.input.write(payload);
  }
}

const OPERATIONS = {
  initialize(guest, { hostname }) {
    guest.hostname = hostname;
  },
  setClock() {},
  freeze() {},
  thaw() {},
  sync() {},
  mountDrive: (guest, { path, drive }) => guest.mount(path, drive),
  prepareVolumes() {},
  /** A mount is only a note in memory, which holds the volume's id. */
  mountVolume: (guest, { volumeId, path }) => guest.write(`/dev/shm/.mounts${path}`, volumeId),
  unmountVolumes: (guest, { paths }) => paths.forEach((path) => guest.write(`/dev/shm/.mounts${path}`, null)),
  flushVolumes() {},
  /** A guest has no folders. */
  list() {},
  lookUpUser: (_guest, { user: name }) => ({ name, uid: 1000, gid: 1000, groups: [], home: '/home/user' }),
  metrics: (guest) => ({ ...IDLE, cpuTotalMs: Date.now(), runningCommands: guest.processes().length }),

  async start(guest, options, call) {
    const pid = guest.spawn(options);
    call.message({ pid, droppedBytes: 0 });
    const print = (channel, output) => call.send(Kind.data, output, CHANNELS[channel]);
    call.message({ code: await guest.run(pid, options.args.at(-1), options.env, print), signal: null, cause: null });
  },

  async awaitExit(guest, { process: { pid } }, call, machine) {
    if (!guest.knows(pid)) throw failure('not-found', `process with pid ${pid} not found`);
    call.message({});
    while (guest.exitOf(pid) === undefined && machine.state !== 'gone') await sleep(20, undefined, { ref: false });
    return { code: guest.exitOf(pid), signal: null, cause: null };
  },

  listProcesses(guest, _options, call) {
    for (const process of guest.processes()) call.message(process);
  },

  async write(guest, { at }, call, machine) {
    const content = await text(call.input);
    // The step may have been delayed into a pause, and a stopped guest can neither write nor say that it has.
    await machine.untilRunning();
    guest.write(pathOf(at), content);
    return { path: pathOf(at) };
  },

  read(guest, { at }, call) {
    const content = guest.read(pathOf(at));
    if (content === undefined) throw failure('not-found', `${pathOf(at)} does not exist`);
    call.message({ length: Buffer.byteLength(content), modifiedMs: 0 });
    const bytes = Buffer.from(content);
    for (let at = 0; at < bytes.length; at += PIECE_BYTES) call.send(Kind.data, bytes.subarray(at, at + PIECE_BYTES));
  },

  /** On every port but one, an HTTP server answers with the guest's name, or as `/www<path>` says: `{headers, body}`. */
  async connectPort(guest, options, call) {
    if (options.port === CLOSED_PORT) throw failure('refused', 'Nothing listens there.');
    const port = new Duplex({
      read() {},
      write(chunk, _encoding, done) {
        call.send(Kind.data, chunk);
        done();
      },
      final(done) {
        call.send(Kind.end);
        done();
      },
    });
    call.input.on('data', (chunk) => port.push(chunk)).once('close', () => port.push(null));
    createServer((req, res) => {
      const { headers = {}, body = guest.hostname } = JSON.parse(guest.read(`/www${req.url}`) ?? '{}');
      for (const [name, value] of Object.entries(headers)) res.setHeader(name, value);
      res.end(body);
    }).emit('connection', port);
    call.message({});
    await once(port, 'close');
  },
};

async function answer(machine, call, request) {
  const [[name, options]] = Object.entries(request);
  try {
    if (!OPERATIONS[name]) throw failure('unsupported', `A simulated guest cannot ${name}.`);
    if (name === 'initialize') machine.sandbox = options.hostname;
    const result = await machine.step(`agent.${name}`, () => OPERATIONS[name](machine.guest, options, call, machine));
    call.send(Kind.done, JSON.stringify(result ?? {}));
  } catch (error) {
    call.send(Kind.fail, JSON.stringify({ code: error.agentCode ?? 'failed', message: error.message }));
  }
}

/** Speaks the guest agent's protocol on `socket`, and only while the machine's CPUs run. */
export async function serveAgent(socket, machine) {
  const calls = new Map();
  socket.write(GREETING);
  for await (const { kind, id, payload } of framesOf(socket)) {
    await machine.untilRunning();
    if (kind === Kind.open) {
      calls.set(id, new Call(socket, id));
      void answer(machine, calls.get(id), JSON.parse(payload)).then(() => calls.delete(id));
    } else if (kind === Kind.data) calls.get(id)?.receive(payload);
    else if (kind === Kind.end) calls.get(id)?.input.end();
    else if (kind === Kind.cancel) calls.get(id)?.input.destroy();
  }
}
