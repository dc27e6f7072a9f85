import { existsSync, writeFileSync } from 'node:fs';
import { basename, join } from 'node:path';
import { Blocks } from './blocks.ts';
import { Guest } from './guest.ts';
import { Machine } from './machine.ts';

/** What outlives one host's worker: its machines and its block daemon. It runs in the test's process. */
export class Hardware {
  /** By pid, until each has ended. */
  machines = new Map();
  /** The network policy that each slot was last given. */
  policies = new Map();
  #exits = new Map();
  #step;

  constructor(home, steps) {
    this.blocks = new Blocks(join(home, 'host'));
    this.#step = (name, sandbox, work) => steps.run(name, { home, sandbox }, work);
  }

  /** A worker's call, such as `machine.pause`. One that has not begun when `crashed` aborts never does. */
  call(name, args, crashed) {
    if (name === 'exited') return this.#exits.get(args[0]);
    const [part, method] = name.split('.');
    const parts = { blocks: this.blocks, network: this.#network, driver: this.#driver, machine: this.#machine };
    const machine = part === 'machine' ? this.machines.get(args[0]) : this.#machineAt(args[0]);
    return this.#step(name, machine?.sandbox, () => {
      crashed.throwIfAborted();
      return parts[part][method](...args);
    });
  }

  async powerOff() {
    await Promise.all([...this.machines.values()].map((machine) => machine.kill()));
    this.blocks.disks.clear();
    this.blocks.memories.clear();
  }

  #network = {
    enforce: (slot, egress) => void this.policies.set(slot, egress),
  };

  #driver = {
    spawn: (directory, slot) => {
      const machine = new Machine(directory, slot, this.#step);
      this.machines.set(machine.pid, machine);
      this.#exits.set(
        machine.pid,
        machine.exited.finally(() => this.machines.delete(machine.pid)),
      );
      return machine.pid;
    },
    adopt: (directory) => {
      const machine = this.#machineAt(directory);
      return machine && { pid: machine.pid, slot: machine.slot };
    },
    reclaim: (directory) => this.#machineAt(directory)?.kill(),
  };

  #machine = {
    boot: (pid, { diskPath, drives }) => {
      this.#alive(pid).guest = new Guest(this.blocks.disks.get(diskPath).entries, [], this.#entriesOf(drives));
      this.#alive(pid).resume();
    },
    restore: (pid, { diskPath, drives, memoryPath, statePath, paused }) => {
      if (!existsSync(statePath)) throw new Error(`${statePath} is missing`);
      const { disks, memories } = this.blocks;
      this.#alive(pid).guest = new Guest(
        disks.get(diskPath).entries,
        memories.get(memoryPath).entries,
        this.#entriesOf(drives),
      );
      if (!paused) this.#alive(pid).resume();
    },
    pause: (pid) => this.#alive(pid).pause(),
    resume: (pid) => this.#alive(pid).resume(),
    capture: (pid, { statePath, layerId }) => {
      const { state, guest } = this.#alive(pid);
      if (state !== 'paused') throw new Error('only a paused machine can be captured');
      this.blocks.writeLayer(layerId, guest.memory);
      writeFileSync(statePath, layerId);
      return 'nothing';
    },
    kill: (pid) => this.machines.get(pid)?.kill(),
  };

  #entriesOf(drives) {
    const { disks, memories } = this.blocks;
    return drives.map(({ path, readOnly }) =>
      readOnly ? Object.freeze(memories.get(path).entries) : disks.get(path).entries,
    );
  }

  #alive(pid) {
    if (!this.machines.has(pid)) throw new Error('the VMM has ended');
    return this.machines.get(pid);
  }

  /** By its folder, by its disks, whose names begin with the folder's, or by its slot. */
  #machineAt(given) {
    const place = typeof given === 'string' ? given.replace(/\.drive\d+$/, '') : given;
    return [...this.machines.values()].find(({ directory, slot }) =>
      [directory, basename(directory), slot].includes(place),
    );
  }
}
