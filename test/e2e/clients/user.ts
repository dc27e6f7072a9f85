import { mkdtempSync, rmSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { execa } from 'execa';
import { startResolver } from '../../support/outside.ts';
import { AENV, requireNoRouteOut } from '../../support/server.ts';
import { pythonWithSdk } from '../../support/toolchain.ts';

const NAME_SERVER = '127.0.53.1';
const OWN_RESOLVER =
  'mount --bind "$0/resolv.conf" /etc/resolv.conf && mount --bind "$0/nsswitch.conf" /etc/nsswitch.conf';

/** Runs programs with the variables in `env` and no others. */
export class User {
  home = mkdtempSync(join(tmpdir(), 'aenv-user-'));
  env = {};
  #prefix = [];

  /**
   * From now on its programs resolve names as on a plain Debian, in a mount namespace of their own. With `wildcard`
   * every name leads to loopback, and without it no name server answers.
   */
  async useResolver({ wildcard }) {
    requireNoRouteOut();
    writeFileSync(join(this.home, 'resolv.conf'), `nameserver ${NAME_SERVER}\n`);
    writeFileSync(join(this.home, 'nsswitch.conf'), 'passwd: files\nhosts: files dns\n');
    this.#prefix = ['unshare', '--mount', 'sh', '-c', `${OWN_RESOLVER} && exec "$@"`, this.home];
    if (wildcard) this.resolver = await startResolver(() => '127.0.0.1', 53, NAME_SERVER);
  }

  /** The variables of a shell that had `before`, and has evaluated what `aenv env` prints for that server. */
  async evaluate({ home }, flags, before = {}) {
    const script = 'lines=$("$@") && eval "$lines" && env -0';
    const command = [process.execPath, AENV, 'env', '--home', home, '--cache-dir', this.home, ...flags];
    const env = { PATH: process.env.PATH, AENV_CONFIG: '/dev/null', ...before };
    const { stdout } = await execa('sh', ['-c', script, 'sh', ...command], { env, extendEnv: false });
    const pairs = [...stdout.matchAll(/([^=\0]+)=([^\0]*)/g)].map(([, ...pair]) => pair);
    return Object.fromEntries(pairs.filter(([name]) => /^(E2B|NODE|SSL|CURL)_/.test(name)));
  }

  run(program, args, { env, ...options } = {}) {
    const own = { HOME: this.home, PATH: process.env.PATH, ...this.env, ...env };
    const input = options.input === undefined ? { stdin: 'ignore' } : {};
    const [file, ...rest] = [...this.#prefix, program, ...args];
    return execa(file, rest, { cwd: this.home, env: own, extendEnv: false, ...input, ...options });
  }

  node(args, options) {
    return this.run(process.execPath, args, options);
  }

  async python(args, options) {
    return this.run(await pythonWithSdk(), args, options);
  }

  stop() {
    this.resolver?.close();
    rmSync(this.home, { recursive: true });
  }
}
