#!/usr/bin/env node
import { isCheckout, launch } from './lib/launch.js';

// In a checkout, an API server bundles the console.
const packages = ['serve', 'api'].includes(process.argv[2]) ? 'development' : 'production';

launch(isCheckout ? 'cli/main.ts' : 'dist/cli/main.js', { packages });
