// Runs the scripts of package.json that are for working on aenv itself.
import { launch, root } from './lib/launch.js';

// npm calls `prepare` when it packs the package or installs it elsewhere, and also after every `npm ci` here.
const { INIT_CWD, npm_command, npm_config_global } = process.env;
const installingHere =
  `${INIT_CWD}/`.startsWith(`${root}/`) && npm_config_global !== 'true' && !['pack', 'publish'].includes(npm_command);

if (process.argv[2] !== 'prepare') launch('scripts/tasks.ts', { packages: 'development' });
else if (!installingHere) launch('scripts/package.ts', { packages: 'development' });
