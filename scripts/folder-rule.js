// An ESLint rule: imports between the source folders point one way only.
import { isBuiltin } from 'node:module';
import { dirname, relative, resolve, sep } from 'node:path';

/** A folder may import those after it. */
export const SOURCE_FOLDERS = [
  'cli',
  'console',
  'api',
  'worker',
  'workflows',
  'activities',
  'host',
  'fleet',
  'temporal',
  'db',
  'store',
  'config',
  'domain',
  'util',
];
const NOT_FOR_API = ['worker', 'host'];
const FREE_OF_IO = ['zod', 'ipaddr.js', 'node:buffer', 'node:crypto', 'node:path', 'node:path/posix', 'node:util'];

const SOURCE = resolve(import.meta.dirname, '..');
const folderOf = (path) => relative(SOURCE, path).split(sep)[0];

function folderFault(from, to, typesOnly) {
  if (from === to) return undefined;
  if (!SOURCE_FOLDERS.includes(to)) return `${from}/ may import only the source folders.`;
  if (SOURCE_FOLDERS.indexOf(to) < SOURCE_FOLDERS.indexOf(from))
    return `${from}/ may not import ${to}/, which is above it.`;
  if (to === 'console') return `${from}/ may not import console/, which runs in a browser.`;
  if (from === 'console' && !['domain', 'util'].includes(to)) return 'console/ may import only domain/ and util/.';
  if (from === 'api' && NOT_FOR_API.includes(to)) return `api/ may not import ${to}/, which runs on another machine.`;
  if (to === 'db' && NOT_FOR_API.includes(from)) return `${from}/ may not import db/: hosts never connect to it.`;
  if (from === 'workflows' && !['domain', 'util'].includes(to) && !(to === 'activities' && typesOnly)) {
    return 'workflows/ may import only domain/, util/ and, with `import type`, activities/.';
  }
  return undefined;
}

function packageFault(from, name, typesOnly) {
  if (from === 'workflows' && isBuiltin(name)) return `workflows/ is replayed, so it may not import ${name}.`;
  if (from === 'console' && isBuiltin(name)) return `console/ runs in a browser, so it may not import ${name}.`;
  if (from === 'domain' && !typesOnly && !FREE_OF_IO.includes(name)) {
    return `domain/ does no I/O, so it may not import ${name}.`;
  }
  return undefined;
}

export const folderRule = {
  meta: { type: 'problem', schema: [] },
  create(context) {
    const from = folderOf(context.filename);
    const check = (node) => {
      const name = node.source?.value;
      if (typeof name !== 'string') return;
      const typesOnly = node.type === 'TSImportType' || (node.importKind ?? node.exportKind) === 'type';
      const message = name.startsWith('.')
        ? folderFault(from, folderOf(resolve(dirname(context.filename), name)), typesOnly)
        : packageFault(from, name, typesOnly);
      if (message) context.report({ node, message });
    };
    return {
      ImportDeclaration: check,
      ImportExpression: check,
      ExportAllDeclaration: check,
      ExportNamedDeclaration: check,
      TSImportType: check,
    };
  },
};
