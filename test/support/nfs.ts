// An NFSv3 client (RFC 1813) that can also send what a kernel never would.
import { randomInt } from 'node:crypto';
import { once } from 'node:events';
import { connect } from 'node:net';

export const [NFS, MOUNT] = [100_003, 100_005];

const PROCEDURES = `null getattr setattr lookup access readlink read write create mkdir symlink mknod remove rmdir
  rename link readdir readdirplus fsstat fsinfo pathconf commit`.split(/\s+/);

const STATUSES = {
  ...{ 1: 'PERM', 2: 'NOENT', 5: 'IO', 13: 'ACCES', 17: 'EXIST', 18: 'XDEV', 20: 'NOTDIR', 21: 'ISDIR', 22: 'INVAL' },
  ...{ 27: 'FBIG', 28: 'NOSPC', 30: 'ROFS', 63: 'NAMETOOLONG', 66: 'NOTEMPTY', 70: 'STALE', 10_005: 'TOOSMALL' },
};

export const KINDS = { file: 1, folder: 2, block: 3, character: 4, link: 5, socket: 6, fifo: 7 };

/** A number is a word, a bigint is two, and text or bytes follow their length. */
export function xdr(...values) {
  const encode = (value) => {
    if (typeof value === 'number') return Buffer.from(Uint32Array.of(value).buffer).swap32();
    if (typeof value === 'bigint') return Buffer.from(BigUint64Array.of(value).buffer).swap64();
    const bytes = Buffer.from(value);
    return Buffer.concat([encode(bytes.length), bytes, Buffer.alloc(-bytes.length & 3)]);
  };
  return Buffer.concat(values.flat(Infinity).map(encode));
}

const maybe = (value) => (value === undefined ? 0 : [1, value]);

export const settable = ({ mode, uid, gid, size, mtime } = {}) => [
  [mode, uid, gid, size === undefined ? size : BigInt(size)].map(maybe),
  0,
  mtime === undefined ? 0 : [2, mtime, 0],
];

class Reader {
  constructor(bytes) {
    this.rest = bytes;
  }

  take(count) {
    if (count > this.rest.length) throw new Error('the reply is too short');
    const taken = this.rest.subarray(0, count);
    this.rest = this.rest.subarray(count);
    return taken;
  }

  word = () => this.take(4).readUInt32BE();
  long = () => this.take(8).readBigUInt64BE();
  number = () => Number(this.long());
  optional = (read) => (this.word() ? read() : undefined);

  bytes = () => {
    const length = this.word();
    return this.take(length + (-length & 3)).subarray(0, length);
  };

  attributes = () => {
    const [kind, mode, links, uid, gid] = [0, 1, 2, 3, 4].map(this.word);
    const [size, , , , inode] = [0, 1, 2, 3, 4].map(this.number);
    const [, , mtime] = [0, 1, 2, 3, 4, 5].map(this.word);
    return { kind, mode, links, uid, gid, size, inode, mtime };
  };

  after = () => this.optional(this.attributes);
  change = () => (this.optional(() => this.take(24)), this.after());
  created = () => [this.optional(this.bytes), this.after(), this.change()][0];
}

export class NfsClient {
  user = { uid: 0, gid: 0, groups: [] };
  xid = randomInt(2 ** 30);
  #waiting = new Map();

  /** `from` is the guest's address, on loopback. */
  static async connect(port, from) {
    const socket = connect({ host: '127.0.0.1', port, localAddress: from, noDelay: true });
    const client = new NfsClient(socket);
    await once(socket, 'connect');
    return client;
  }

  constructor(socket) {
    let unread = Buffer.alloc(0);
    this.socket = socket.on('error', () => undefined);
    this.closed = new Promise((resolve) => socket.once('close', resolve));
    void this.closed.then(() => this.#waiting.forEach(({ reject }) => reject(new Error('closed'))));
    socket.on('data', (chunk) => {
      unread = Buffer.concat([unread, chunk]);
      for (let end; unread.length >= 4 && unread.length >= (end = 4 + (unread.readUInt32BE() & 0x7fff_ffff));) {
        const reply = new Reader(unread.subarray(4, end));
        unread = unread.subarray(end);
        const xid = reply.word();
        this.#waiting.get(xid)?.resolve(reply);
        this.#waiting.delete(xid);
      }
    });
  }

  close() {
    this.socket.destroy();
  }

  /** A whole call, without its record mark. */
  message(program, procedure, body) {
    const { uid, gid, groups } = this.user;
    const credential = xdr(0, 'guest', uid, gid, groups.length, groups);
    return Buffer.concat([xdr(++this.xid, 0, 2, program, 3, procedure, 1, credential, 0, ''), body]);
  }

  /** Gives the reply from after its id. */
  send(message) {
    if (this.socket.destroyed) return Promise.reject(new Error('closed'));
    const reply = Promise.withResolvers();
    this.#waiting.set(message.readUInt32BE(), reply);
    this.socket.write(Buffer.concat([xdr(2 ** 31 + message.length), message]));
    return reply.promise;
  }

  /** Fails with the name of the status. */
  async call(name, args, parse = () => undefined) {
    const [program, procedure] = name === 'mount' ? [MOUNT, 1] : [NFS, PROCEDURES.indexOf(name)];
    const reply = await this.send(this.message(program, procedure, xdr(args)));
    const verdict = [0, 1, 2, 3, 4].map(reply.word).at(-1);
    if (verdict !== 0) throw new Error(`RPC ${verdict}`);
    const status = reply.word();
    if (status !== 0) throw new Error(STATUSES[status] ?? `status ${status}`);
    const result = parse(reply);
    if (reply.rest.length > 0) throw new Error('the reply is too long');
    return result;
  }

  mount = (path) => this.call('mount', [path], (reply) => [reply.bytes(), reply.take(4 * reply.word())][0]);
  stat = (file) => this.call('getattr', [file], (reply) => reply.attributes());
  set = (file, wanted) => this.call('setattr', [file, settable(wanted), 0], (reply) => reply.change());
  lookUp = (folder, name) => this.call('lookup', [folder, name], (r) => [r.bytes(), r.after(), r.after()][0]);
  access = (file) => this.call('access', [file, 63], (reply) => (reply.after(), reply.word()));
  target = (link) => this.call('readlink', [link], (reply) => (reply.after(), reply.bytes().toString()));
  remove = (folder, name) => this.call('remove', [folder, name], (reply) => reply.change());
  removeFolder = (folder, name) => this.call('rmdir', [folder, name], (reply) => reply.change());
  rename = (...names) => this.call('rename', names, (reply) => [reply.change(), reply.change()]);
  link = (file, folder, name) => this.call('link', [file, folder, name], (r) => [r.after(), r.change()][0]);
  commit = (file) => this.call('commit', [file, 0n, 0], (reply) => (reply.change(), reply.long()));

  #make = (name, ...args) => this.call(name, args, (reply) => reply.created());
  create = (folder, name, wanted = { mode: 0o644 }) => this.#make('create', folder, name, 1, settable(wanted));
  createOrOpen = (folder, name, wanted) => this.#make('create', folder, name, 0, settable(wanted));
  createOnce = (folder, name, verifier) => this.#make('create', folder, name, 2, verifier);
  makeFolder = (folder, name, wanted = { mode: 0o755 }) => this.#make('mkdir', folder, name, settable(wanted));
  makeLink = (folder, name, target) => this.#make('symlink', folder, name, settable(), target);
  makeSpecial = (folder, name, kind, mode) => this.#make('mknod', folder, name, kind, settable({ mode }), 1, 3);

  read = (file, offset = 0, count = 2 ** 20) =>
    this.call('read', [file, BigInt(offset), count], (reply) => {
      const [, , isEnd, data] = [reply.after(), reply.word(), reply.word(), reply.bytes()];
      return { data, isEnd: isEnd === 1 };
    });

  text = async (file) => (await this.read(file)).data.toString();

  /** Gives the verifier. */
  write = (file, data, offset = 0, stable = 0) =>
    this.call('write', [file, BigInt(offset), Buffer.byteLength(data), stable, data], (reply) =>
      [reply.change(), reply.word(), reply.word(), reply.long()].at(-1),
    );

  space = (file) =>
    this.call('fsstat', [file], (reply) => {
      const [, total, free, available] = [reply.after(), ...[0, 1, 2, 3, 4, 5].map(reply.number), reply.word()];
      return { total, free, available };
    });

  /** One page. */
  list = (folder, { cookie = 0n, bytes = 65_536, plus = true } = {}) =>
    this.call(plus ? 'readdirplus' : 'readdir', [folder, cookie, 0n, bytes, plus ? bytes : []], (reply) => {
      const [, , entries] = [reply.after(), reply.long(), []];
      while (reply.word()) {
        const [inode, name, next] = [reply.number(), reply.bytes().toString(), reply.long()];
        const more = plus && { attributes: reply.after(), handle: reply.optional(reply.bytes) };
        entries.push({ inode, name, cookie: next, ...more });
      }
      return { entries, isEnd: reply.word() === 1 };
    });

  async put(folder, name, data) {
    const file = await this.create(folder, name);
    await this.write(file, data, 0, 2);
    return file;
  }
}
