// A worker's end of the simulated machine driver, block daemon and network. Their state is in the test's process.
import { randomInt } from 'node:crypto';
import { connect, createServer } from 'node:net';
import { join } from 'node:path';
import { createInterface } from 'node:readline';
import { pipeline } from 'node:stream';
import { incompatibility } from '../../../domain/compatibility.ts';
import { AGENT_PORT } from '../../../domain/guest.ts';
import type { Platform } from '../../../host/index.ts';

const VMM = { name: 'qemu', version: 'simulated', cpu: process.env.SIMULATED_CPU ?? 'none' };
const BLOCK_CALLS = 'openDisk sealDisk closeDisk openMemory closeMemory list layersInUse compress merge'.split(' ');

const nothing = async () => {};

/** Gives the function that calls this home's hardware. */
function connectToHardware(path, home) {
  const socket = connect(path).once('close', () => process.kill(process.pid, 'SIGKILL'));
  const calls = [];
  createInterface(socket).on('line', (line) => {
    const { id, result, error } = JSON.parse(line);
    if (error) calls[id].reject(new Error(error));
    else calls[id].resolve(result);
    delete calls[id];
  });
  return (name, ...args) => {
    const id = calls.push(Promise.withResolvers()) - 1;
    socket.write(`${JSON.stringify({ id, home, name, args })}\n`);
    return calls[id].promise;
  };
}

/** A slot is an address on loopback, from which connections lead to the agent of the machine in `folders.get(index)`. */
function simulatedNetwork(call, folders) {
  function open(index) {
    const address = `127.${index >> 16}.${(index >> 8) & 255}.${index & 255}`;
    const server = createServer({ noDelay: true }, (host) => {
      const agent = connect(join(folders.get(index) ?? '/nowhere', 'agent.sock'));
      pipeline(host, agent, host, () => host.destroy());
    }).listen(AGENT_PORT, address);
    const enforce = (egress) => call('network.enforce', index, egress);
    return { index, address, server, namespacePath: String(index), enforce, mute: nothing, unmute: nothing };
  }

  // Workers may share a network namespace, so each begins somewhere else.
  let next = randomInt(1 << 16, 250 << 16);
  return {
    address: '127.0.0.1',
    spareCount: 0,
    acquire: async () => open(next++),
    adopt: open,
    release: ({ server }) => void server.close(),
    routeVolumes: nothing,
    refill: nothing,
    detach: nothing,
    stop: nothing,
  };
}

function simulatedDriver(call, folders) {
  const machineOf = (pid) => ({
    pid,
    vmm: VMM,
    exited: call('exited', pid).then((detail) => ({ detail })),
    pause: () => call('machine.pause', pid),
    resume: () => call('machine.resume', pid),
    capture: (options) => call('machine.capture', pid, options),
    kill: () => call('machine.kill', pid),
    detach() {},
  });

  async function spawn({ directory, namespacePath }) {
    folders.set(Number(namespacePath), directory);
    return machineOf(await call('driver.spawn', directory, Number(namespacePath)));
  }

  async function start(step, machine, { signal, ...options }) {
    const aborted = Promise.withResolvers();
    const abort = () => aborted.reject(signal.reason);
    signal?.addEventListener('abort', abort);
    try {
      signal?.throwIfAborted();
      await Promise.race([call(step, machine.pid, options), aborted.promise]);
      return machine;
    } catch (error) {
      await machine.kill();
      throw error;
    } finally {
      signal?.removeEventListener('abort', abort);
    }
  }

  return {
    vmm: VMM,
    incompatibility: (saved) => incompatibility(saved, VMM),
    boot: async (options) => start('machine.boot', await spawn(options), options),
    restore: async (options) => start('machine.restore', await spawn(options), options),
    async spawnSpare(options) {
      const machine = await spawn(options);
      return { machine, restore: (options) => start('machine.restore', machine, options) };
    },
    async adopt(directory) {
      const found = await call('driver.adopt', directory);
      if (found) folders.set(found.slot, directory);
      return found && machineOf(found.pid);
    },
    reclaim: (directory) => call('driver.reclaim', directory),
  };
}

export function simulatedPlatform(socketPath, home): Platform {
  const call = connectToHardware(socketPath, home);
  const folders = new Map();
  return {
    startBlocks: async ({ layersDirectory }) => ({
      ...Object.fromEntries(BLOCK_CALLS.map((name) => [name, (...args) => call(`blocks.${name}`, ...args)])),
      layerPath: (id) => join(layersDirectory, id),
      // Stored layers are read whole, so there is no cache.
      cached: async () => new Map(),
      limitCache: nothing,
      forget: nothing,
      detach: nothing,
      stop: nothing,
    }),
    startNetwork: async () => simulatedNetwork(call, folders),
    chooseDriver: async () => simulatedDriver(call, folders),
  };
}
