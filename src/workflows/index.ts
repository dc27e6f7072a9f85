export { buildBaseTemplate } from './base-template.ts';
export { persistSnapshot } from './persist.ts';
export { sandbox } from './sandbox/workflow.ts';
