// `aenv serve` on a host that has no modules of its own, as one with another kernel.
import { serve } from '../../cli/server/serve.ts';
import { loadSettings } from '../../config/settings/load.ts';
import { toolchain } from './toolchain.ts';

const { settings } = await loadSettings({}, process.env);
process.exit(await serve(settings, { ...(await toolchain()), modules: undefined }));
