// Which hosts can restore a saved machine.
import type { Vmm } from './machine.ts';

export const VMM_TITLES = { qemu: 'QEMU', firecracker: 'Firecracker' };

/** Hosts of one model measure their counters a little differently. */
const TSC_TOLERANCE = 0.01;

const CPU_MISMATCH: Record<Vmm['name'], (saved: string, here: string) => string | undefined> = {
  /** Each is the model, then `@` and the counter's rate in kHz. */
  qemu(saved, here) {
    const [[model = '', kHz = 'an unknown number of'], [ownModel = '', ownKHz = '']] = [
      saved.split('@'),
      here.split('@'),
    ];
    if (model !== ownModel) return `its guest saw the CPU ${model}, and this host emulates ${ownModel}`;
    if (Math.abs(Number(kHz) / Number(ownKHz) - 1) <= TSC_TOLERANCE) return undefined;
    return `its guest's clock counts at ${kHz} kHz, and this host's CPU at ${ownKHz} kHz`;
  },

  /** Each is the model and then the flags, with spaces between. Firecracker does not move a guest between models. */
  firecracker(saved, here) {
    const [[model = '', ...flags], [ownModel = '', ...ownFlags]] = [saved.split(' '), here.split(' ')];
    if (model !== ownModel) return `its guest saw the CPU ${model}, and this host has ${ownModel}`;
    const missing = flags.filter((flag) => !ownFlags.includes(flag));
    return missing.length === 0 ? undefined : `its guest saw CPU features that this host lacks: ${missing.join(', ')}`;
  },
};

const series = ({ version }: Vmm): string => version.split('.', 2).join('.');

/** Why a machine that `saved` wrote cannot be restored by `here`, or undefined if it can. */
export function incompatibility(saved: Vmm, here: Vmm): string | undefined {
  // Both VMMs may change their saved state with any release that is more than a patch.
  if (saved.name !== here.name || series(saved) !== series(here)) {
    return `it was saved by ${VMM_TITLES[saved.name]} ${saved.version}, and this host runs ${VMM_TITLES[here.name]} ${here.version}`;
  }
  return saved.cpu === here.cpu ? undefined : CPU_MISMATCH[here.name](saved.cpu, here.cpu);
}

/** Where either is unknown, the host is worth asking. */
export const restores = (here: Vmm | undefined, saved: Vmm | undefined): boolean =>
  !here || !saved || !incompatibility(saved, here);
