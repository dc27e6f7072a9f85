import { mkdirSync, mkdtempSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { dirname, join } from 'node:path';
import { execa } from 'execa';
import { expect, onTestFinished } from 'vitest';
import { AENV, eventually } from '../support/server.ts';
import { pythonWithSdk } from '../support/toolchain.ts';

/** Someone who runs the real `aenv` in a home of their own, with none of the test's variables. */
export class User {
  home = mkdtempSync(join(tmpdir(), 'aenv-user-'));

  #options({ env, ...options } = {}) {
    const own = { HOME: this.home, PATH: `${this.home}/bin:${process.env.PATH}`, ...env };
    return { cwd: this.home, env: own, extendEnv: false, reject: false, ...options };
  }

  write(files) {
    for (const [path, content] of Object.entries(files)) {
      mkdirSync(dirname(join(this.home, path)), { recursive: true });
      writeFileSync(join(this.home, path), content, { mode: String(content).startsWith('#!') ? 0o755 : 0o644 });
    }
  }

  /** Its input is a pipe that stays open, unless the options give one. */
  run(args, options) {
    return execa(process.execPath, [AENV, ...args], this.#options(options));
  }

  /** The output of a command that must succeed. */
  async ok(...args) {
    const { exitCode, stdout, stderr } = await this.run(args);
    expect(exitCode, `aenv ${args.join(' ')}: ${stderr}`).toBe(0);
    return stdout;
  }

  async json(...args) {
    return JSON.parse(await this.ok(...args));
  }

  /** The one line of a command that must fail. */
  async refusal(...args) {
    const { exitCode, stderr } = await this.run(args);
    expect([exitCode, stderr]).toEqual([1, expect.stringMatching(/^aenv: .*$/)]);
    return stderr;
  }

  async terminal(...args) {
    const relay = [join(import.meta.dirname, 'cli-terminal.py'), process.execPath, AENV, ...args];
    const child = execa(await pythonWithSdk(), relay, this.#options());
    onTestFinished(() => void child.stdin.end());
    let [screen, seen] = ['', 0];
    child.stdout.on('data', (text) => (screen += text));
    const send = (order) => child.stdin.write(`${JSON.stringify(order)}\n`);
    return {
      send,
      type: (keys) => send({ keys }),
      /** Waits until this appears below what was last waited for. */
      async shows(pattern) {
        const match = await eventually(() => pattern.exec(screen.slice(seen)), 30_000).catch(() => {
          throw new Error(`${pattern} is not on the screen:\n${screen}`);
        });
        seen += match.index + match[0].length;
        return match;
      },
      ended: async () => ({ ...JSON.parse((await child).stderr), screen }),
    };
  }
}
