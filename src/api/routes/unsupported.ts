import { Router } from 'express';
import { sendJson } from '../../domain/http.ts';

const NOT_BUILT: Record<string, string[]> = {
  'A retention for paused sandboxes is': ['/sandboxes/:id/paused-retention'],
  'Metrics are': ['/sandboxes/metrics', '/sandboxes/:id/metrics'],
  'Sandbox logs are': ['{/v2}/sandboxes/:id/logs'],
  'The history of tags is': ['/templates/:id/tags/*rest'],
  'Volumes are': ['/volumes{/*rest}', '/volumecontent/*rest'],
  'Secrets are': ['/secrets{/*rest}'],
};

/** E2B's routes that are not built. A 404 would read as "no such sandbox", and the SDK does not retry a 501. */
export function unsupportedRoutes(): Router {
  const router = Router();
  for (const [subject, paths] of Object.entries(NOT_BUILT)) {
    const body = { code: 501, error_code: 'unsupported', message: `${subject} not supported yet.` };
    router.all(paths, (_req, res) => sendJson(res, 501, body));
  }
  return router;
}
