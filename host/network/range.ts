// Chooses the guests' address range, and keeps it for as long as machines may use it.
import { readlink, rm } from 'node:fs/promises';
import { join } from 'node:path';
import { execa } from 'execa';
import { z } from 'zod';
import { AenvError } from '../../domain/errors.ts';
import { FORMAT, Format } from '../../domain/record.ts';
import { readRecord, replaceFile } from '../../store/files.ts';
import { type AddressRange, formatRange, overlaps, parseRange } from '../../util/address-range.ts';
import { currentBootId } from '../../util/process.ts';
import { UNJUDGED_SOURCES } from './rules.ts';

const CANDIDATES = [
  ...Array.from({ length: 16 }, (_, offset) => `10.${200 + offset}.0.0/16`),
  '172.30.0.0/16',
  '198.18.0.0/16',
].map(parseRange);

/** The range that a run has claimed and not given back, and the kernel and namespace that it did so in. */
const Claim = z.object({ format: Format, range: z.cidrv4(), place: z.string() });

const CLAIM_FILE = 'claim.json';

const KernelRoutes = z.array(z.object({ dst: z.string() }));

async function routedRanges(): Promise<AddressRange[]> {
  const { stdout } = await execa('ip', ['-4', '-json', 'route', 'show', 'table', 'all']);
  return (
    KernelRoutes.parse(JSON.parse(stdout || '[]'))
      .filter(({ dst }) => dst !== 'default')
      .map(({ dst }) => parseRange(dst))
      // A VPN's two halves of the address space are a default route too.
      .filter(({ size }) => size < 2 ** 31)
  );
}

/** `wanted`, or else the first of the usual ranges, provided that no route of the host overlaps it. */
export async function chooseRange(wanted: AddressRange | undefined): Promise<AddressRange> {
  const routed = await routedRanges();
  const clash = (range: AddressRange): AddressRange | undefined => routed.find((route) => overlaps(route, range));
  const taken = wanted && clash(wanted);
  if (wanted && taken) {
    throw new AenvError(
      'invalid',
      `AENV_NETWORK_RANGE ${formatRange(wanted)} overlaps the route to ${formatRange(taken)}; choose an unused range.`,
    );
  }
  if (wanted && wanted.size > UNJUDGED_SOURCES.size) {
    throw new AenvError('invalid', `AENV_NETWORK_RANGE ${formatRange(wanted)} is too wide; the widest is a /4.`);
  }
  const range = wanted ?? CANDIDATES.find((candidate) => !clash(candidate));
  if (!range) throw new AenvError('invalid', 'Every usual address range is routed here; set AENV_NETWORK_RANGE.');
  return range;
}

const currentPlace = async (): Promise<string> => `${currentBootId()} ${await readlink('/proc/self/ns/net')}`;

/** The range of a run that is under way or has not stopped cleanly, whose machines may be running. */
export async function claimedRange(directory: string): Promise<AddressRange | undefined> {
  const claim = await readRecord(join(directory, CLAIM_FILE), Claim).catch(() => undefined);
  return claim?.place === (await currentPlace()) ? parseRange(claim.range) : undefined;
}

export async function claimRange(directory: string, wanted: AddressRange | undefined): Promise<AddressRange> {
  const claimed = await claimedRange(directory);
  if (claimed) {
    if (wanted && formatRange(wanted) !== formatRange(claimed)) {
      throw new AenvError(
        'conflict',
        `Machines of the last run may still use ${formatRange(claimed)}; start with that AENV_NETWORK_RANGE and stop cleanly before changing it.`,
      );
    }
    return claimed;
  }
  const range = await chooseRange(wanted);
  const claim = { format: FORMAT, range: formatRange(range), place: await currentPlace() };
  await replaceFile(join(directory, CLAIM_FILE), JSON.stringify(claim));
  return range;
}

export const releaseRange = (directory: string): Promise<void> => rm(join(directory, CLAIM_FILE), { force: true });
