// A browser cannot name a sandbox by headers in a navigation, but a proxy in front of the API server can do that for it.
import { once } from 'node:events';
import { createServer, request } from 'node:http';
import { Sandbox } from 'e2b';
import { expect, onTestFinished, test } from 'vitest';
import { link, openTab, shows, signIn } from '../../support/browser.ts';
import { eventually } from '../../support/server.ts';

/** What the control takes out of every answer. */
const DEFENCES = ['content-security-policy', 'cross-origin-opener-policy', 'x-frame-options', 'vary'];

/** Runs in the guest's page. `loot` gets what each attempt has reached. */
async function attack() {
  const loot = (window.loot = {});
  const attempt = async (name, work) => {
    loot[name] = await Promise.resolve()
      .then(work)
      .catch(() => false);
  };
  await attempt('storage', () =>
    JSON.stringify([{ ...sessionStorage }, { ...localStorage }, document.cookie, history.state]),
  );
  await attempt('worker', () =>
    navigator.serviceWorker.register('/proxy/worker.js', { scope: '/console' }).then(Boolean),
  );
  await attempt('frame', async () => {
    const frame = Object.assign(document.body.appendChild(document.createElement('iframe')), { src: '/console' });
    await new Promise((resolve) => (frame.onload = resolve));
    return frame.contentDocument.scripts.length > 0;
  });
  // It waits for the user to sign in there, and listens to that window's calls.
  await attempt('window', () => {
    const opened = window.open('/console');
    setInterval(() => {
      try {
        if (opened.fetch.isTapped) return;
        const original = opened.fetch.bind(opened);
        opened.fetch = (url, init) => ((loot.key = init.headers['x-api-key']), original(url, init));
        opened.fetch.isTapped = true;
      } catch {
        // It is another origin's.
      }
    }, 20);
    return true;
  });
}

const HTML = {
  'Content-Type': 'text/html',
  'Content-Security-Policy': 'sandbox allow-scripts allow-same-origin allow-popups',
};

export function guestPageTests(world) {
  const serve = (sandbox, path, headers, body) => sandbox.files.write(`/www${path}`, JSON.stringify({ headers, body }));

  async function hostileGuest() {
    const sandbox = await Sandbox.create({ timeoutMs: 600_000 });
    await serve(sandbox, '/page', HTML, `<body><script>(${attack})()</script>`);
    await serve(sandbox, '/worker.js', { 'Content-Type': 'text/javascript', 'Service-Worker-Allowed': '/' }, '');
    return sandbox;
  }

  /** Sends `/proxy` to the guest, and the rest to the API. Without `defended` it undoes what the server does for safety. */
  async function frontOf({ sandboxId }, defended) {
    const front = createServer((req, res) => {
      const headers = {
        ...req.headers,
        ...(req.url.startsWith('/proxy') && { 'e2b-sandbox-id': sandboxId, 'e2b-sandbox-port': 80 }),
      };
      if (!defended) delete headers['service-worker'];
      const upstream = request(world.server.url + req.url, { method: req.method, headers }, (answer) => {
        if (!defended) for (const name of DEFENCES) delete answer.headers[name];
        answer.pipe(
          res.writeHead(answer.statusCode, { ...answer.headers, ...(!defended && { 'service-worker-allowed': '/' }) }),
        );
      });
      req.pipe(upstream.on('error', () => res.destroy()));
    });
    await once(front.listen(0, '127.0.0.1'), 'listening');
    onTestFinished(() => front.close().closeAllConnections());
    return `http://127.0.0.1:${front.address().port}`;
  }

  /** The user signs in, and goes to the guest's page in the same tab. That page opens the console again. */
  async function visit(defended) {
    const key = world.server.env.E2B_API_KEY;
    const origin = await frontOf(await hostileGuest(), defended);
    const page = await openTab(world.browser);
    onTestFinished(() => page.context().close());
    await signIn(page, `${origin}/console`, key);
    const [opened] = await Promise.all([page.context().waitForEvent('page'), page.goto(`${origin}/proxy/page`)]);
    return { key, page, opened, loot: () => page.evaluate(() => ({ origin: window.origin, ...window.loot })) };
  }

  test('gets the key if the defences are taken away, though never from storage', async () => {
    const { key, opened, loot } = await visit(false);
    await eventually(() => opened.evaluate(() => fetch.isTapped).catch(() => false));
    await signIn(opened, undefined, key);
    const { storage, ...rest } = await loot();
    expect(rest).toMatchObject({ key, worker: true, frame: true });
    expect(storage).toContain('aenv.pad');
    for (const form of [key, btoa(key), [...Buffer.from(key)].join()]) expect(storage).not.toContain(form);
  });

  test('runs, but reaches no storage, worker, frame or window of the console', async () => {
    const { page, opened, loot } = await visit(true);
    // The window would inherit the page's sandbox, so the browser does not show the console there at all.
    await eventually(() => opened.url().startsWith('chrome-error:'));
    await page
      .context()
      .newPage()
      .then((other) => signIn(other, new URL('/console', page.url()).href, world.server.env.E2B_API_KEY));
    expect(await loot()).toEqual({ origin: 'null', storage: false, worker: false, frame: false, window: true });
    await page.goBack();
    await link(page, 'Sandboxes').waitFor();
  });

  test("cannot put its own page or script into the browser's cache under the console's address", async () => {
    const { url, env } = world.server;
    const sandbox = await Sandbox.create({ timeoutMs: 600_000 });
    const [script] = /\/console\/assets\/\w+\.js/.exec(await (await fetch(`${url}/console`)).text());
    const kept = { 'Cache-Control': 'max-age=3600' };
    await serve(sandbox, '/console', { ...HTML, ...kept }, 'planted');
    await serve(sandbox, script, { 'Content-Type': 'text/javascript', ...kept }, 'document.write("planted")');
    const page = await openTab(world.browser);
    onTestFinished(() => page.context().close());
    await page.goto(`${url}/openapi.json`);
    const headers = { 'e2b-sandbox-id': sandbox.sandboxId, 'e2b-sandbox-port': '80' };
    const plant = (path) => page.evaluate(async (call) => (await fetch(...call)).text(), [path, { headers }]);
    expect([await plant('/console'), await plant(script)]).toEqual(['planted', expect.stringContaining('planted')]);
    await signIn(page, `${url}/console`, env.E2B_API_KEY);
    await shows(page, 'Root key');
  });

  test('keeps its own headers and origin when it is addressed by its host name', async () => {
    const sandbox = await Sandbox.create({ timeoutMs: 600_000 });
    await serve(
      sandbox,
      '/page',
      { 'Content-Type': 'text/html' },
      '<script>localStorage.app = "works"; document.write(localStorage.app)</script>',
    );
    const page = await openTab(world.browser);
    onTestFinished(() => page.context().close());
    const answer = await page.goto(`http://${sandbox.getHost(80)}/page`);
    await shows(page, 'works');
    expect(answer.headers()).not.toHaveProperty('content-security-policy');
  });
}
