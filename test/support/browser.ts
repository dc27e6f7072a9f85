// Real Chromium, in the network namespace of the test that starts it.
import { chromium } from 'playwright-core';
import { requireNoRouteOut } from './server.ts';
import { chromiumProgram } from './toolchain.ts';

const TIMEOUT_MS = 60_000;

export async function startBrowser() {
  requireNoRouteOut();
  const args = ['--disable-gpu', '--disable-quic', '--no-proxy-server'];
  return chromium.launch({ executablePath: await chromiumProgram(), args, timeout: 2 * TIMEOUT_MS });
}

/** A tab of a new profile. Its `faults` are the page's uncaught errors, and what the content security policy has refused. */
export async function openTab(browser, options = {}) {
  const context = await browser.newContext({ viewport: { width: 1280, height: 800 }, ...options });
  context.setDefaultTimeout(TIMEOUT_MS);
  const page = await context.newPage();
  const faults = [];
  page.on('pageerror', (error) => faults.push(error.message));
  page.on(
    'console',
    (message) => /Content Security Policy|Trusted/i.test(message.text()) && faults.push(message.text()),
  );
  return Object.assign(page, { faults });
}

/** By the keyboard alone. */
export async function signIn(page, url, key) {
  if (url) await page.goto(url);
  await page.getByLabel('API key').waitFor();
  await page.keyboard.insertText(key);
  await page.keyboard.press('Enter');
  await page.getByRole('navigation', { name: 'Console' }).waitFor();
}

export const button = (within, name) => within.getByRole('button', { name, exact: typeof name === 'string' });
export const link = (within, name) => within.getByRole('link', { name, exact: typeof name === 'string' });
export const shows = (within, text) => within.getByText(text).filter({ visible: true }).first().waitFor();
export const rowsOf = (page, name) => page.getByRole('table', { name, exact: true }).locator('tbody tr');
