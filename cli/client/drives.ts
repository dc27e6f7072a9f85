import { InvalidArgumentError, Option } from 'commander';
import type { CreateDrives } from '../../domain/drives.ts';
import { wholeNumber } from './resources.ts';

export interface DriveOptions {
  drive?: CreateDrives;
}

const FORM = '<id>=<image>[,path=<folder>][,subpath=<folder>][,size=<MiB>][,rw]';

function parseDrive(text: string): CreateDrives[number] {
  const [first = '', ...options] = text.split(',');
  const [, driveID, image] = /^([^=]+)=(.+)$/s.exec(first) ?? [];
  if (driveID === undefined || image === undefined) throw new InvalidArgumentError(`Write it as ${FORM}.`);
  const drive: CreateDrives[number] = { driveID, source: { image } };
  for (const option of options) {
    const [, name, value = ''] = /^(path|subpath|size)=(.+)$/s.exec(option) ?? [];
    if (name === 'path') drive.mountPath = value;
    else if (name === 'subpath') drive.subPath = value;
    else if (name === 'size') drive.diskSizeMB = wholeNumber(1)(value);
    else if (option === 'rw' || option === 'ro') drive.readOnly = option === 'ro';
    else throw new InvalidArgumentError(`Write it as ${FORM}.`);
  }
  return drive;
}

export const driveOption = (): Option =>
  new Option(
    '--drive <id=image>',
    'attach a read-only drive made from an image; add ,rw ,path=<folder> ,subpath=<folder> or ,size=<MiB>; repeatable',
  ).argParser((text, given: CreateDrives | undefined) => [...(given ?? []), parseDrive(text)]);
