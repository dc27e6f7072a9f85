import { readFile } from 'node:fs/promises';
import { join } from 'node:path';
import { z } from 'zod';
import { type CaptureRequest, type ControlContext, initialBasis, type VmmControl } from './control.ts';
import { FILES } from './folder.ts';
import { connectWhenListening } from './listening.ts';
import type { CaptureBasis, RestoreOptions } from './machine.ts';
import { blockNodes, INCOMING, mappedMemory } from './qemu-files.ts';
import { Qmp } from './qmp.ts';

const Status = z.object({ running: z.boolean() });

/** The monitor's answer is a sentence that ends in the address. */
const HostAddress = z
  .string()
  .regex(/ is 0x[0-9a-f]+\s*$/)
  .transform((sentence) => BigInt(sentence.slice(sentence.lastIndexOf('0x'))));

export class QemuControl implements VmmControl {
  readonly #context: ControlContext;
  #monitor: Promise<Qmp> | undefined;

  constructor(context: ControlContext) {
    this.#context = context;
    // QEMU drops the console's output while nobody listens, so a guest cannot fill the disk while we are away.
    context.log.copyFrom(this.#connect(FILES.consoleSocket));
  }

  async boot(): Promise<void> {
    await this.#context.answer(this.#run());
  }

  async restore(options: RestoreOptions, spare = false): Promise<void> {
    const { statePath, paused } = options;
    if (spare) await this.#configure(options);
    const sendState = async (): Promise<void> => {
      const state = await readFile(statePath);
      (await this.#connect(FILES.incomingSocket)).end(state);
    };
    await this.#context.answer(Promise.all([sendState(), paused ? this.isPaused() : this.#run()]));
  }

  async pause(): Promise<void> {
    await this.#execute('stop');
  }

  async resume(): Promise<void> {
    await this.#execute('cont');
  }

  async isPaused(): Promise<boolean> {
    return !Status.parse(await this.#execute('query-status')).running;
  }

  /** The host's kernel knows only which pages were written since the start, so those are compared with `previous`. */
  async capture({ record, layerId, stateFile, previous = [] }: CaptureRequest): Promise<CaptureBasis> {
    const [address] = await Promise.all([
      this.#execute('human-monitor-command', { 'command-line': 'gpa2hva 0' }),
      // The one command that saves devices without memory. With `live` it would give up the disk.
      this.#execute('xen-save-devices-state', { filename: stateFile, live: false }),
    ]);
    const { blocks, pid } = this.#context;
    await blocks.captureMemory({
      pid,
      address: HostAddress.parse(address),
      bytes: record.memoryMiB * 2 ** 20,
      layerId,
      previous,
    });
    return previous.length > 0 ? 'previous-capture' : initialBasis(record);
  }

  /** Gives a spare what others have on their command line. */
  async #configure(options: RestoreOptions): Promise<void> {
    const disks = Promise.all(blockNodes(options).map((node) => this.#execute('blockdev-add', node)));
    disks.catch(() => undefined);
    for (const object of mappedMemory(options.memoryMiB)) await this.#execute('object-add', object);
    await disks;
    await Promise.all([
      this.#execute('qom-set', { path: '/machine', property: 'memory-backend', value: '/objects/ram' }),
      this.#execute('x-exit-preconfig'),
      this.#execute('migrate-incoming', { uri: INCOMING }),
    ]);
  }

  /** QEMU starts with its CPUs stopped. While it is still loading a state, `cont` takes effect at the end. */
  async #run(): Promise<void> {
    const monitor = await this.#openMonitor();
    await Promise.all([monitor.nextEvent('RESUME'), monitor.execute('cont')]);
  }

  #execute(command: string, args?: object): Promise<unknown> {
    return this.#context.answer(this.#openMonitor().then((monitor) => monitor.execute(command, args)));
  }

  #openMonitor(): Promise<Qmp> {
    const connect = async (): Promise<Qmp> => new Qmp(await this.#connect(FILES.controlSocket));
    this.#monitor = this.#monitor?.then((monitor) => (monitor.closed ? connect() : monitor), connect) ?? connect();
    return this.#monitor;
  }

  #connect(name: string): ReturnType<typeof connectWhenListening> {
    return connectWhenListening(join(this.#context.workFolder, name), this.#context.signal);
  }
}
