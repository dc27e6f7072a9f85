export { buildBaseTemplate } from './base-template.ts';
export { convertLayer, inspectImage } from './build/images.ts';
export { importImages } from './build/import.ts';
export { buildTemplate } from './build/workflow.ts';
export { collectGarbage } from './gc.ts';
export { watchOverHost } from './host.ts';
export { persistSnapshot } from './persist.ts';
export { sandbox } from './sandbox/workflow.ts';
export { deliverEvent } from './webhook.ts';
