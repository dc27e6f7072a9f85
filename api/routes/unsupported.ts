import { Router } from 'express';
import { sendJson } from '../../util/http.ts';

const NOT_BUILT: Record<string, string[]> = {
  'Volumes are': ['/volumes', '/volumecontent'],
};

/**
 * Refuses E2B's routes that are not built, and all below them. A 404 would read as "no such sandbox", and the SDK does
 * not retry a 501. Mount it before the key check and the body parser: a volume's content comes with no key, and not as JSON.
 */
export function refuseUnsupportedRoutes(): Router {
  const router = Router();
  for (const [subject, paths] of Object.entries(NOT_BUILT)) {
    const body = { code: 501, error_code: 'unsupported', message: `${subject} not supported yet.` };
    router.use(paths, (_req, res) => sendJson(res, 501, body));
  }
  return router;
}
