// The commands for usage, hosts, keys and teams.
import type { Command } from 'commander';
import { addTeamOptions } from '../quotas.ts';
import { calling, output } from './common.ts';

const usage = () => import('../usage.ts');
const nodes = () => import('../nodes.ts');
const keys = () => import('../keys.ts');
const teams = () => import('../teams.ts');

export function addUsageCommands(program: Command): void {
  program
    .command('usage')
    .description("add up the team's hours, ends and stored bytes, or with the root key every team's")
    .option('--by <group>', 'team, key, template or metadata.<key>', 'team')
    .option('--since <time>', 'a time, or an age such as 90m, 12h or 7d (default: 30 days before --until)')
    .option('--until <time>', 'a time or an age (default: now)')
    .addOption(output().choices(['table', 'json', 'csv']))
    .action(calling(usage, 'usage'));
  program
    .command('audit')
    .description('list administrative changes, with the root key')
    .option('--since <time>', 'a time, or an age such as 90m, 12h or 7d')
    .option('--until <time>', 'a time or an age')
    .option('--key <name>', 'only the calls of this key')
    .addOption(output())
    .action(calling(usage, 'audit'));
}

export function addNodeCommands(program: Command): void {
  const node = program.command('node').description("list, drain and remove the fleet's hosts");
  node.command('list').alias('ls').description('list nodes').addOption(output()).action(calling(nodes, 'list'));
  node
    .command('drain <name>')
    .description("move a node's sandboxes to others, and wait until all that it holds is durable")
    .option('-d, --detach', 'do not wait')
    .action(calling(nodes, 'drain'));
  node
    .command('remove <name>')
    .alias('rm')
    .description('declare a node lost now, so that its sandboxes with checkpoints go on elsewhere')
    .option('--force', 'also if it answers and is not empty')
    .action(calling(nodes, 'remove'));
  node.command('undrain <name>').description('let a node take sandboxes again').action(calling(nodes, 'undrain'));
}

export function addKeyCommands(program: Command): void {
  const key = program.command('key').description('add, list and revoke API keys, with the root key');
  key
    .command('add <name>')
    .description('make a key, and print it this once')
    .option('--team <team>', 'the team that it acts for (default: default)')
    .option('--read-only', 'it may list and read, but change nothing and run no command')
    .action(calling(keys, 'add'));
  key.command('list').alias('ls').description('list the added keys').addOption(output()).action(calling(keys, 'list'));
  key.command('revoke <name>').alias('rm').description('end a key on every API server').action(calling(keys, 'revoke'));
}

export function addTeamCommands(program: Command): void {
  const team = program.command('team').description('add, list, change and remove teams, with the root key');
  addTeamOptions(team.command('add <name>').description('add a team')).action(calling(teams, 'add'));
  team
    .command('list')
    .alias('ls')
    .description('list the teams, with their use and quotas')
    .addOption(output())
    .action(calling(teams, 'list'));
  addTeamOptions(team.command('set <name>').description("change a team's quotas, or what its pulls may use")).action(
    calling(teams, 'set'),
  );
  team
    .command('kill <name>')
    .description("kill all of a team's sandboxes, paused ones too")
    .action(calling(teams, 'kill'));
  team
    .command('remove <name>')
    .alias('rm')
    .description('remove a team that has no sandbox, template or volume, with its keys, secrets and webhooks')
    .action(calling(teams, 'remove'));
}
