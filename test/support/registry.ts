// A real container registry on loopback, behind a proxy that counts downloads and hands out tokens.
import { randomUUID, sign, X509Certificate } from 'node:crypto';
import { once } from 'node:events';
import { mkdtemp, readFile, rm, writeFile } from 'node:fs/promises';
import { createServer, request, type IncomingMessage, type ServerResponse } from 'node:http';
import type { AddressInfo } from 'node:net';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { pipeline } from 'node:stream';
import { setTimeout as sleep } from 'node:timers/promises';
import { execa } from 'execa';
import { connectUnix } from '../../util/unix-socket.ts';
import type { TestImage, TestIndex } from './images.ts';
import { registryProgram } from './toolchain.ts';

/** The one account of a registry with `auth`. */
export const REGISTRY_LOGIN = { type: 'registry', username: 'tester', password: 'secret' } as const;

const PASSWORD_BCRYPT = '$2b$04$E1ysyfzXVmePFMta1eT43uTCldfi22oVI3faVZuSPOx93ZkAzfrbq';
const BASIC_HEADER = `Basic ${btoa(`${REGISTRY_LOGIN.username}:${REGISTRY_LOGIN.password}`)}`;
const SERVICE = 'test-registry';

export interface Download {
  digest: string;
  /** Sent so far. */
  bytes: number;
  isRange: boolean;
}

export interface TestRegistry {
  /** `127.0.0.1:<port>`, which also serves as `AENV_REGISTRY_MIRROR`. */
  host: string;
  /** Pushes to `repository[:tag]`, and returns the full name. For Docker Hub's `ubuntu`, push `library/ubuntu`. */
  push(name: string, image: TestImage | TestIndex): Promise<string>;
  /** Every blob request that was answered with data. Empty it to count afresh. */
  downloads: Download[];
  /** Every manifest request that was answered, such as `GET app latest`. Docker Hub counts the GETs. */
  manifestRequests: string[];
  /** The digest of every blob that was sent to it, and not mounted. */
  uploads: string[];
  /** Deletes a blob's data, as a registry's own collector might. */
  lose(digest: string): Promise<void>;
  /** The sum of `downloads`, for one blob or for all. */
  downloaded(digest?: string): { requests: number; bytes: number };
  stop(): Promise<void>;
}

/** Returns a function that signs a token for scopes such as `repository:app:pull`. */
async function createIssuer(certificatePath: string): Promise<(...scopes: string[]) => string> {
  const keyPath = `${certificatePath}.key`;
  const flags = ['-x509', '-newkey', 'ec', '-pkeyopt', 'ec_paramgen_curve:P-256', '-nodes', '-subj', `/CN=${SERVICE}`];
  await execa('openssl', ['req', ...flags, '-keyout', keyPath, '-out', certificatePath]);
  const key = await readFile(keyPath);
  const header = { alg: 'ES256', x5c: [new X509Certificate(await readFile(certificatePath)).raw.toString('base64')] };
  return (...scopes) => {
    const access = scopes
      .map((scope) => scope.split(':'))
      .map(([type, name, actions = '']) => ({ type, name, actions: actions.split(',') }));
    const claims = { iss: SERVICE, aud: SERVICE, exp: Math.floor(Date.now() / 1000) + 3600, jti: randomUUID(), access };
    const signed = [header, claims].map((part) => Buffer.from(JSON.stringify(part)).toString('base64url')).join('.');
    return `${signed}.${sign('sha256', Buffer.from(signed), { key, dsaEncoding: 'ieee-p1363' }).toString('base64url')}`;
  };
}

async function pushTo(base: string, authorization: string, tag: string, root: TestImage | TestIndex): Promise<void> {
  async function send(method: string, path: string, body?: Buffer, type = 'application/octet-stream') {
    const response = await fetch(new URL(path, base), {
      method,
      body,
      headers: { authorization, 'content-type': type },
    });
    const text = await response.text();
    if (!response.ok) throw new Error(`${method} ${path} answered ${response.status} ${text}`);
    return response;
  }
  if ('manifests' in root) {
    for (const child of root.manifests) await pushTo(base, authorization, child.digest, child);
  } else {
    for (const { digest, bytes } of [root.config, ...root.layers]) {
      const upload = (await send('POST', 'blobs/uploads/')).headers.get('location');
      await send('PUT', `${upload}&digest=${digest}`, bytes);
    }
  }
  await send('PUT', `manifests/${tag}`, root.bytes, root.mediaType);
}

type Counts = Pick<TestRegistry, 'downloads' | 'manifestRequests' | 'uploads'>;

function forward(
  socketPath: string,
  { downloads, manifestRequests, uploads }: Counts,
  from: IncomingMessage,
  to: ServerResponse,
): void {
  const { method, url: path, headers } = from;
  const upstream = request({ socketPath, method, path, headers }, (answer) => {
    // Its client has hung up, as a cancelled export does, and `pipeline` would throw.
    if (to.destroyed) return void answer.destroy();
    const status = answer.statusCode ?? 502;
    const manifest = /^\/v2\/(.+)\/manifests\/(.+)$/.exec(path ?? '');
    if (manifest && status === 200) manifestRequests.push([method, ...manifest.slice(1)].join(' '));
    if (method === 'PUT' && status === 201)
      uploads.push(...new URL(path, 'http://localhost').searchParams.getAll('digest'));
    const digest = /\/blobs\/(sha256:\w+)$/.exec(path ?? '')?.[1];
    if (digest && method === 'GET' && status < 300) {
      const download = { digest, bytes: 0, isRange: status === 206 };
      downloads.push(download);
      answer.on('data', (chunk: Buffer) => (download.bytes += chunk.length));
    }
    pipeline(answer, to.writeHead(status, answer.headers), () => undefined);
  });
  from.pipe(upstream.on('error', () => to.destroy()));
}

/** With `auth`, pulls need `REGISTRY_LOGIN`: sent with each request, or traded for a token. */
export async function startRegistry({ auth }: { auth?: 'basic' | 'bearer' } = {}): Promise<TestRegistry> {
  const folder = await mkdtemp(join(tmpdir(), 'aenv-registry-'));
  const at = (name: string): string => join(folder, name);
  const issue = auth === 'bearer' ? await createIssuer(at('issuer.pem')) : undefined;
  const downloads: Download[] = [];
  const counts: Counts = { downloads, manifestRequests: [], uploads: [] };

  const front = createServer((from, to) => {
    const url = new URL(from.url ?? '/', 'http://localhost');
    if (!issue || url.pathname !== '/token') forward(at('socket'), counts, from, to);
    else if (from.headers.authorization !== BASIC_HEADER) to.writeHead(401).end();
    else to.end(JSON.stringify({ token: issue(...url.searchParams.getAll('scope')), expires_in: 3600 }));
  });
  await once(front.listen(0, '127.0.0.1'), 'listening');
  const host = `127.0.0.1:${(front.address() as AddressInfo).port}`;

  const token = { realm: `http://${host}/token`, service: SERVICE, issuer: SERVICE, rootcertbundle: at('issuer.pem') };
  const config = {
    version: '0.1',
    log: { level: 'error', accesslog: { disabled: true } },
    storage: { filesystem: { rootdirectory: at('data') } },
    http: { net: 'unix', addr: at('socket'), relativeurls: true, secret: randomUUID() },
    auth: auth && { basic: { htpasswd: { realm: SERVICE, path: at('htpasswd') } }, bearer: { token } }[auth],
  };
  await writeFile(at('htpasswd'), `${REGISTRY_LOGIN.username}:${PASSWORD_BCRYPT}\n`);
  await writeFile(at('config.yml'), JSON.stringify(config));
  const server = execa(await registryProgram(), ['serve', at('config.yml')], { extendEnv: false, reject: false });

  async function stop(): Promise<void> {
    front.close().closeAllConnections();
    server.kill('SIGKILL');
    await server;
    await rm(folder, { recursive: true, force: true });
  }

  while (!(await connectUnix(at('socket')).catch(() => undefined))?.destroy()) {
    const ended = await Promise.race([server, sleep(10)]);
    if (!ended) continue;
    await stop();
    throw new Error(`The registry did not start: ${ended.stderr}`);
  }

  return {
    host,
    ...counts,
    stop,
    lose: (digest) =>
      rm(at(`data/docker/registry/v2/blobs/sha256/${digest.slice(7, 9)}/${digest.slice(7)}`), { recursive: true }),
    async push(name, image) {
      const [repository, tag = 'latest'] = name.split(':');
      const authorization = issue ? `Bearer ${issue(`repository:${repository}:pull,push`)}` : BASIC_HEADER;
      await pushTo(`http://${host}/v2/${repository}/`, authorization, tag, image);
      return `${host}/${repository}:${tag}`;
    },
    downloaded(digest) {
      const matching = downloads.filter((download) => digest === undefined || download.digest === digest);
      return { requests: matching.length, bytes: matching.reduce((sum, { bytes }) => sum + bytes, 0) };
    },
  };
}
