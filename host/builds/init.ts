import type { StartPlan } from '../../domain/builds/plan.ts';
import { AenvError } from '../../domain/errors.ts';
import { awaitServices, findSystemd, startSystemd } from '../agent/systemd.ts';
import type { StepContext } from './guest.ts';

const SERVICES_SECONDS = 120;

/** Runs the image's enabled services, if `wanted` says so. Returns whether systemd is then the machine's init. */
export async function startInit({ agent, log, signal }: StepContext, wanted: StartPlan['init']): Promise<boolean> {
  if (wanted === undefined) return false;
  const systemd = await findSystemd(agent, signal);
  if ('problem' in systemd) {
    const reason = 'reason' in systemd ? systemd.reason : undefined;
    if (wanted === 'always') {
      throw new AenvError('invalid', `--init cannot run: ${reason ?? 'the image has no systemd; install it'}`);
    }
    if (reason) log.write(`Warning: The image's services do not run: ${reason}.`, 'warn');
    return false;
  }
  log.write('Starting systemd');
  await startSystemd(agent, systemd.program, signal);
  const warning = await awaitServices(agent, SERVICES_SECONDS, signal);
  if (warning) log.write(`Warning: ${warning}.`, 'warn');
  return true;
}
