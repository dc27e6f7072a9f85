// The commands for what a team stores: snapshots, volumes and secrets.
import type { Command } from 'commander';
import { wholeNumber } from '../resources.ts';
import { calling, metadata, output, seconds, wait } from './common.ts';

const snapshots = () => import('../snapshots.ts');
const imageExports = () => import('../exports.ts');
const volumes = () => import('../volumes.ts');
const volumeTransfer = () => import('../volume-transfer.ts');
const secrets = () => import('../team-secrets.ts');

export function addSnapshotCommands(program: Command): void {
  const snapshot = program.command('snapshot').alias('snap').description('create, list, export and delete snapshots');
  snapshot
    .command('create <id>')
    .description('save a sandbox as a snapshot that others can start from')
    .option('--name <name>', "the snapshot's name")
    .addOption(wait())
    .action(calling(snapshots, 'create'));
  snapshot
    .command('list')
    .alias('ls')
    .description('list snapshots')
    .option('--sandbox-id <id>', 'only those of this sandbox')
    .addOption(output())
    .action(calling(snapshots, 'list'));
  snapshot
    .command('retry <snapshot>')
    .description('store a snapshot or a paused sandbox again, after that has failed')
    .addOption(wait())
    .action(calling(snapshots, 'retry'));
  snapshot
    .command('delete <snapshot...>')
    .alias('rm')
    .description('delete snapshots')
    .action(calling(snapshots, 'remove'));
  snapshot
    .command('export <snapshot> <destination>')
    .description('write a snapshot, a template or a checkpoint as an OCI image, to a registry or a file.tar')
    .option('--force', 'replace a tag that stands for another image, or the file')
    .option('--tag <image>', "the image's name in the file (default: localhost/ and the file's name)")
    .option('-d, --detach', 'do not wait for the export')
    .addOption(seconds('stop waiting after this long'))
    .action(calling(imageExports, 'start'));

  const exported = program.command('export').description('list, follow and stop what `snapshot export` has begun');
  exported
    .command('list')
    .alias('ls')
    .description('list exports')
    .addOption(output())
    .action(calling(imageExports, 'list'));
  exported
    .command('watch <id> [file]')
    .description('follow an export, and save its archive')
    .option('--force', 'replace the file')
    .addOption(seconds('stop waiting after this long'))
    .action(calling(imageExports, 'watch'));
  exported
    .command('delete <id...>')
    .alias('rm')
    .description('cancel exports that run, or delete those that have ended and their archives')
    .action(calling(imageExports, 'remove'));
}

export function addVolumeCommands(program: Command): void {
  const volume = program.command('volume').description('create, list, delete and fill volumes');
  volume
    .command('create <name>')
    .description('make an empty volume')
    .option('--size-mb <MiB>', 'the most that it may hold (default: 65536)', wholeNumber(1))
    .action(calling(volumes, 'create'));
  volume.command('list').alias('ls').description('list volumes').addOption(output()).action(calling(volumes, 'list'));
  volume
    .command('delete <volume...>')
    .alias('rm')
    .description('delete volumes that no sandbox has mounted, with their files')
    .action(calling(volumes, 'remove'));
  volume
    .command('upload <volume> <local>')
    .argument('[remote]', 'where it goes', '/')
    .description('copy a file or a folder into a volume, over the files that are there')
    .option('--uid <n>', 'the owner of what it makes', wholeNumber(0))
    .option('--gid <n>', 'their group', wholeNumber(0))
    .action(calling(volumeTransfer, 'upload'));
  volume
    .command('download <volume> <remote>')
    .argument('[local]', 'where it goes', '.')
    .description('copy a file or a folder out of a volume')
    .option('--force', 'replace local files')
    .action(calling(volumeTransfer, 'download'));
}

export function addSecretCommands(program: Command): void {
  const secret = program.command('secret').description('set, list and delete the secrets that header rules use');
  secret
    .command('set <name>')
    .description('store a secret, or replace its value, from standard input')
    .option('--from-file <path>', 'read the value from this file')
    .addOption(metadata('label it, in place of the labels that it has'))
    .action(calling(secrets, 'set'));
  secret.command('list').alias('ls').description('list secrets').addOption(output()).action(calling(secrets, 'list'));
  secret.command('delete <secret...>').alias('rm').description('delete secrets').action(calling(secrets, 'remove'));
}
