import { setTimeout as sleep } from 'node:timers/promises';

/** How `base` is warmed up begins so. */
const WARM_UP = 'sudo true && git --version';
const IN_MEMORY = /^\/(dev\/shm|proc)\//;
const MOUNTS = '/dev/shm/.drives';

/**
 * What a simulated machine runs: files, and a shell with a handful of commands. Files under /dev/shm and processes live
 * in memory, and all other files on a disk, so a snapshot keeps or loses them as it would in a real guest.
 */
export class Guest {
  hostname;

  /** Each is a list of `[path, text]`, of which the last for a path counts. A text of null is a removal. */
  constructor(disk, memory = [], drives = []) {
    this.disk = disk;
    this.drives = drives;
    this.memory = [...memory];
  }

  read(path) {
    return this.#entriesFor(path).findLast(([name]) => name === path)?.[1] ?? undefined;
  }

  write(path, text) {
    this.#entriesFor(path).push([path, text]);
  }

  /** A drive's paths are those of the guest, so it shows its files only where they say. */
  mount(path, drive) {
    this.write(MOUNTS, JSON.stringify([[path, drive], ...this.#mounts()]));
  }

  processes() {
    return [...new Map(this.memory)].flatMap(([path, text]) =>
      path.startsWith('/proc/') && text ? JSON.parse(text) : [],
    );
  }

  spawn({ tag = null, label = null }) {
    const pid = this.memory.length + 2;
    this.write(`/proc/${pid}`, JSON.stringify({ pid, tag, label }));
    return pid;
  }

  exitOf(pid) {
    const code = this.read(`/dev/shm/.exit/${pid}`);
    return code && Number(code);
  }

  knows(pid) {
    return this.read(`/proc/${pid}`) !== undefined || this.exitOf(pid) !== undefined;
  }

  /** Runs commands that are joined by `&&`. A command that it does not know fails, and says so. */
  async run(pid, script, env, print) {
    let code = 0;
    for (const command of script.startsWith(WARM_UP) ? [] : script.split('&&')) {
      const expanded = command.replace(/\$(\w+)/g, (_, name) => env[name] ?? '');
      const [, words, target] = /^(.*?)(?:>\s*(\S+))?$/s.exec(expanded.trim());
      const result = await this.#execute(...words.trim().split(/\s+/));
      if (typeof result !== 'string') {
        if (result.error) print('stderr', `${result.error}\n`);
        code = result.code;
        break;
      }
      if (target) this.write(target, result);
      else if (result) print('stdout', result);
    }
    this.write(`/proc/${pid}`, null);
    this.write(`/dev/shm/.exit/${pid}`, String(code));
    return code;
  }

  /** The output, or the failure. */
  async #execute(program, ...args) {
    const missing = (what) => ({ code: 1, error: `${program}: ${what} does not exist` });
    if (program === 'true' || program === ':') return '';
    if (program === 'exit') return { code: Number(args[0]) };
    if (program === 'echo') return `${args.join(' ')}\n`;
    if (program === 'hostname') return `${this.hostname}\n`;
    if (program === 'sleep') return sleep(args[0] * 1000, '', { ref: false });
    if (program === 'cat' && args.length === 1) return this.read(args[0]) ?? missing(args[0]);
    if (program === 'kill' && args[0] === '-0') return this.read(`/proc/${args[1]}`) ? '' : missing(args[1]);
    return { code: 127, error: `a simulated guest cannot run: ${[program, ...args].join(' ')}` };
  }

  #mounts() {
    return JSON.parse(this.read(MOUNTS) ?? '[]');
  }

  #entriesFor(path) {
    if (IN_MEMORY.test(path)) return this.memory;
    const [, drive] = this.#mounts().find(([folder]) => path.startsWith(`${folder}/`)) ?? [];
    return drive === undefined ? this.disk : this.drives[drive];
  }
}
