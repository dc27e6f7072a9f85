// Writes tar archives byte by byte, since tests need names and records that tar libraries refuse or repair.

export type Bytes = string | Buffer;

export interface TarEntry {
  path: Bytes;
  /** The header's type flag. */
  type: string;
  content?: Bytes;
  target?: Bytes;
  mode?: number;
  uid?: number;
  gid?: number;
  /** Seconds, or their exact decimal text. */
  mtime?: number | string;
  xattrs?: Record<string, Bytes>;
  device?: [major: number, minor: number];
}
type More = Partial<TarEntry>;

export const DEFAULT_MTIME = 1_700_000_000;

export const file = (path: Bytes, content: Bytes = '', more?: More): TarEntry => ({
  path,
  type: '0',
  content,
  ...more,
});
export const hardLink = (path: Bytes, target: Bytes, more?: More): TarEntry => ({ path, type: '1', target, ...more });
export const symlink = (path: Bytes, target: Bytes, more?: More): TarEntry => ({ path, type: '2', target, ...more });
export const charDevice = (path: Bytes, ...device: [number, number]): TarEntry => ({ path, type: '3', device });
export const blockDevice = (path: Bytes, ...device: [number, number]): TarEntry => ({ path, type: '4', device });
export const directory = (path: Bytes, more?: More): TarEntry => ({ path, type: '5', mode: 0o755, ...more });
export const fifo = (path: Bytes): TarEntry => ({ path, type: '6' });
export const whiteout = (path: string): TarEntry => file(path.replace(/[^/]*$/, '.wh.$&'));
export const opaque = (path: string): TarEntry => file(`${path}/.wh..wh..opq`);

const MAX_OCTAL_ID = 0o7777777;

function paxRecord(key: string, value: Bytes): Buffer {
  const body = Buffer.concat([Buffer.from(` ${key}=`), Buffer.from(value), Buffer.from('\n')]);
  const length = body.length + String(body.length + String(body.length).length).length;
  return Buffer.concat([Buffer.from(String(length)), body]);
}

function member(entry: TarEntry): Buffer[] {
  const content = typeof entry.content === 'string' ? Buffer.from(entry.content) : (entry.content ?? Buffer.alloc(0));
  const header = Buffer.alloc(512);
  const octal = (offset: number, digits: number, value = 0) =>
    header.write(value.toString(8).padStart(digits, '0'), offset, digits);
  Buffer.from(entry.path).copy(header, 0, 0, 100);
  octal(100, 7, entry.mode ?? 0o644);
  octal(108, 7, entry.uid);
  octal(116, 7, entry.gid);
  octal(124, 11, content.length);
  octal(136, 11, typeof entry.mtime === 'number' ? entry.mtime : DEFAULT_MTIME);
  header.write(`        ${entry.type}`, 148);
  Buffer.from(entry.target ?? '').copy(header, 157, 0, 100);
  header.write('ustar\x0000', 257);
  octal(329, 7, entry.device?.[0]);
  octal(337, 7, entry.device?.[1]);
  const checksum = header.reduce((sum, byte) => sum + byte, 0);
  header.write(`${checksum.toString(8).padStart(6, '0')}\0`, 148);
  return [header, content, Buffer.alloc(-content.length & 511)];
}

/** What does not fit a ustar header goes in PAX records, as Docker writes it. */
export function tar(entries: TarEntry[]): Buffer {
  const parts = entries.flatMap((entry) => {
    const { path, target = '', uid = 0, gid = 0, mtime, xattrs = {} } = entry;
    const records = Object.entries(xattrs).map(([name, value]) => paxRecord(`SCHILY.xattr.${name}`, value));
    if (Buffer.byteLength(path) > 100) records.push(paxRecord('path', path));
    if (Buffer.byteLength(target) > 100) records.push(paxRecord('linkpath', target));
    if (uid > MAX_OCTAL_ID) records.push(paxRecord('uid', `${uid}`));
    if (gid > MAX_OCTAL_ID) records.push(paxRecord('gid', `${gid}`));
    if (typeof mtime === 'string') records.push(paxRecord('mtime', mtime));
    const pax = records.length > 0 ? member({ path: 'PaxHeader', type: 'x', content: Buffer.concat(records) }) : [];
    return [...pax, ...member(entry)];
  });
  return Buffer.concat([...parts, Buffer.alloc(1024)]);
}
