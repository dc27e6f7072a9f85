// @ts-check
// Turns a cell into a script: its imports become calls, and it stops at a top-level `await` once it is interrupted.
// Lines keep their numbers.
import { createRequire } from 'node:module';

/** @typedef {import('acorn').AnyNode} Node */
/** @typedef {[start: number, end: number, text: string]} Edit */

/** The global that holds what a rewritten cell calls. */
export const HELPERS = '__aenv';

/** Debian's Node depends on this copy. */
const acorn = /** @type {typeof import('acorn')} */ (createRequire(import.meta.url)('/usr/share/nodejs/acorn'));

/**
 * @param {import('acorn').ImportDeclaration} declaration
 * @param {string} gate
 */
function importAsCall({ source, specifiers }, gate) {
  const named = specifiers.flatMap((specifier) => {
    if (specifier.type === 'ImportNamespaceSpecifier') return [];
    if (specifier.type === 'ImportDefaultSpecifier') return [{ name: 'default', local: specifier.local.name }];
    const { imported, local } = specifier;
    return [{ name: imported.type === 'Identifier' ? imported.name : imported.value, local: local.name }];
  });
  const names = JSON.stringify(named.map(({ name }) => name));
  const module = `await ${gate}, ${HELPERS}.loadNames(${source.raw}, ${names}))`;
  const fields = named.map(({ name, local }) => `${JSON.stringify(name)}: ${local}`);
  const whole = specifiers.find(({ type }) => type === 'ImportNamespaceSpecifier')?.local.name;
  return `const ${whole ? `${whole} = ${module}, ` : ''}{ ${fields.join(', ')} } = ${whole ?? module};`;
}

/**
 * @param {Node} node
 * @returns {Node[]}
 */
const childrenOf = (node) =>
  Object.values(node)
    .flat()
    .filter((child) => typeof child?.type === 'string');

/**
 * In the order of the text.
 * @param {Node} node
 * @param {string} gate The start of a call that waits for the run's leave to go on.
 * @param {boolean} topLevel
 * @returns {Generator<Edit>}
 */
function* editsOf(node, gate, topLevel) {
  if (node.type === 'ImportDeclaration') return yield [node.start, node.end, importAsCall(node, gate)];
  if (node.type === 'ImportExpression') yield [node.start, node.start + 'import'.length, `${HELPERS}.load`];

  const waits = topLevel && node.type === 'AwaitExpression';
  const loopBody = topLevel && node.type === 'ForOfStatement' && node.await ? node.body : undefined;
  if (waits) yield [node.start, node.start + 'await'.length, `await ${gate},`];
  for (const child of childrenOf(node).sort((a, b) => a.start - b.start)) {
    if (child === loopBody) yield [child.start, child.start, `{ await ${gate}); `];
    yield* editsOf(child, gate, topLevel && !node.type.includes('Function'));
    if (child === loopBody) yield [child.end, child.end, ' }'];
  }
  if (waits) yield [node.end, node.end, ')'];
}

/**
 * @param {string} code
 * @param {string} id The run's.
 */
export function rewrite(code, id) {
  if (!/\b(await|import)\b/.test(code)) return code;
  const allowed = { allowAwaitOutsideFunction: true, allowImportExportEverywhere: true, allowHashBang: true };
  const program = acorn.parse(code, { ecmaVersion: 'latest', ...allowed });
  let [script, copied] = ['', 0];
  for (const [start, end, text] of editsOf(program, `${HELPERS}.gate(${JSON.stringify(id)}`, true)) {
    script += code.slice(copied, start) + text + code.slice(start, end).replace(/[^\n]/g, '');
    copied = end;
  }
  return script + code.slice(copied);
}
