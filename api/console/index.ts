// Serves the console's page and its two files. All else that the console needs comes from the public API.
import { hash, randomBytes } from 'node:crypto';
import { promisify } from 'node:util';
import { gzip } from 'node:zlib';
import type { Request, RequestHandler, Response } from 'express';
import { AenvError } from '../../domain/errors.ts';
import type { Services } from '../services.ts';
import { consoleBundle } from './bundle.ts';

export const CONSOLE_PATH = '/console';
const ASSETS = `${CONSOLE_PATH}/assets/`;

export const isConsolePath = (path: string): boolean => path === CONSOLE_PATH || path.startsWith(`${CONSOLE_PATH}/`);

const HEADERS = {
  'x-content-type-options': 'nosniff',
  'referrer-policy': 'no-referrer',
  // No page that opens the console, or that it opens, keeps a handle on its window.
  'cross-origin-opener-policy': 'same-origin',
  'cross-origin-resource-policy': 'same-origin',
  'origin-agent-cluster': '?1',
  'x-frame-options': 'DENY',
};

/** Guests answer on this origin too, so `'self'` may name no script or style. */
const policyOf = (nonce: string): string =>
  [
    "default-src 'none'",
    `script-src 'nonce-${nonce}'`,
    `style-src 'nonce-${nonce}'`,
    "connect-src 'self'",
    'img-src data:',
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    "require-trusted-types-for 'script'",
    "trusted-types 'none'",
  ].join('; ');

const ICON = encodeURIComponent(
  '<svg xmlns="http://www.w3.org/2000/svg" viewBox="-3 -3 22 22"><rect x="-3" y="-3" width="22" height="22" rx="5" fill="#2f5bd8"/>' +
    '<path d="M8 1.75l5.5 3v6.5l-5.5 3-5.5-3v-6.5zM2.5 4.75L8 7.75l5.5-3M8 7.75v6.5" fill="none" stroke="#fff" stroke-width="1.5"/></svg>',
);

interface Asset {
  path: string;
  type: string;
  /** With it, a browser refuses whatever else a cache may hold under that path. */
  integrity: string;
  plain: Buffer;
  zipped: Buffer;
}
type Assets = Record<'script' | 'style', Asset>;

async function assetOf(text: string, type: 'js' | 'css'): Promise<Asset> {
  const [plain, digest] = [Buffer.from(text), hash('sha256', text, 'buffer')];
  return {
    path: `${ASSETS}${digest.toString('hex', 0, 8)}.${type}`,
    type,
    integrity: `sha256-${digest.toString('base64')}`,
    plain,
    zipped: await promisify(gzip)(plain),
  };
}

async function loadAssets(cacheDir: string): Promise<Assets> {
  const { script, style } = await consoleBundle(cacheDir);
  return { script: await assetOf(script, 'js'), style: await assetOf(style, 'css') };
}

const pageOf = ({ script, style }: Assets, nonce: string): string => `<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta name="color-scheme" content="light dark">
<link rel="icon" href="data:image/svg+xml,${ICON}">
<link rel="stylesheet" href="${style.path}" integrity="${style.integrity}" nonce="${nonce}">
<script type="module" src="${script.path}" integrity="${script.integrity}" nonce="${nonce}"></script>
<body><noscript>The aenv console needs JavaScript.</noscript></body>
</html>
`;

function sendAsset(req: Request, res: Response, assets: Assets): void {
  const asset = Object.values(assets).find(({ path }) => path === req.path);
  if (!asset) throw new AenvError('not-found', 'This release of the console has no such file; reload the page.');
  const zips = req.acceptsEncodings('gzip', 'identity') === 'gzip';
  res.type(asset.type).vary('accept-encoding').set('cache-control', 'private, max-age=31536000, immutable');
  if (zips) res.set('content-encoding', 'gzip');
  res.send(zips ? asset.zipped : asset.plain);
}

/** The bundle is loaded at the first request, so that a server which nobody looks at does not pay for it. */
export function serveConsole(services: Pick<Services, 'settings'>): RequestHandler {
  let loading: Promise<Assets> | undefined;
  const load = (): Promise<Assets> =>
    (loading ??= loadAssets(services.settings.cacheDir).catch((error: unknown) => {
      loading = undefined;
      throw error;
    }));
  return async (req, res, next) => {
    if (req.method !== 'GET' && req.method !== 'HEAD') return next();
    if (req.path === '/' && req.get('accept')?.includes('text/html')) return res.redirect(CONSOLE_PATH);
    if (!isConsolePath(req.path)) return next();
    const assets = await load();
    res.set(HEADERS);
    if (req.path.startsWith(ASSETS)) return sendAsset(req, res, assets);
    const nonce = randomBytes(16).toString('base64');
    res.set({ 'content-security-policy': policyOf(nonce), 'cache-control': 'no-store' });
    res.type('html').send(pageOf(assets, nonce));
  };
}
