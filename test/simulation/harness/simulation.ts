import { randomUUID } from 'node:crypto';
import { once } from 'node:events';
import { mkdtempSync, rmSync, writeFileSync } from 'node:fs';
import { createServer } from 'node:net';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { createInterface } from 'node:readline';
import { setupOptions, toolchain } from '../../support/toolchain.ts';
import { Hardware } from './hardware.ts';
import { Steps } from './steps.ts';

/** The hardware of every host that is started with `settings` and `launch`. */
export class Simulation {
  folder = mkdtempSync(join(tmpdir(), 'aenv-simulation-'));
  settings = { SIMULATION: this.folder };
  launch = { program: join(import.meta.dirname, 'aenv.ts') };
  steps = new Steps();
  #hardware = new Map();
  #server = createServer((socket) => this.#serve(socket));

  static async start() {
    const simulation = new Simulation();
    const { folder } = simulation;
    const base = { layerId: randomUUID(), path: join(folder, 'base'), diskMiB: 1024 };
    writeFileSync(base.path, '[]');
    const setup = {
      toolchain: { ...(await toolchain()), base, modules: undefined },
      compileCache: join(setupOptions.cacheDir, 'compiled'),
    };
    writeFileSync(join(folder, 'setup.json'), JSON.stringify(setup));
    await once(simulation.#server.listen(join(folder, 'hardware.sock')), 'listening');
    return simulation;
  }

  hardwareOf({ home }) {
    if (!this.#hardware.has(home)) this.#hardware.set(home, new Hardware(home, this.steps));
    return this.#hardware.get(home);
  }

  /** Every machine that has not ended, on any host, or those of one sandbox. */
  machines(sandboxId) {
    const all = [...this.#hardware.values()].flatMap(({ machines }) => [...machines.values()]);
    return all.filter(({ sandbox }) => sandboxId === undefined || sandbox === sandboxId);
  }

  /** The names of the disks that are open on any host. */
  disks() {
    return [...this.#hardware.values()].flatMap(({ blocks }) => blocks.list().disks);
  }

  /** Ends a host's process and machines at once, and keeps its home. Its next start is one after a reboot. */
  async powerOff(host) {
    await host.stop('SIGKILL');
    await this.hardwareOf(host).powerOff();
    writeFileSync(join(host.home, 'host/boot-id'), randomUUID());
  }

  async destroy() {
    this.steps.reset();
    await Promise.all([...this.#hardware.values()].map((hardware) => hardware.powerOff()));
    this.#server.close();
    rmSync(this.folder, { recursive: true, force: true });
  }

  #serve(socket) {
    const crashed = new AbortController();
    socket.once('close', () => crashed.abort());
    const lines = createInterface(socket).on('error', () => socket.destroy());
    lines.on('line', async (line) => {
      const { id, home, name, args } = JSON.parse(line);
      const answer = { id };
      try {
        answer.result = await this.hardwareOf({ home }).call(name, args, crashed.signal);
      } catch (error) {
        answer.error = error.message;
      }
      if (socket.writable) socket.write(`${JSON.stringify(answer)}\n`);
    });
  }
}
