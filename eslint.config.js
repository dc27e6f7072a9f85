import js from '@eslint/js';
import { defineConfig, globalIgnores } from 'eslint/config';
import tseslint from 'typescript-eslint';
import { folderRule, SOURCE_FOLDERS } from './scripts/folder-rule.js';

const nodeGlobals = Object.fromEntries(Object.getOwnPropertyNames(globalThis).map((name) => [name, 'readonly']));

const NEWER_THAN_NODE_12 = [
  'ChainExpression',
  '[operator=/^(\\?\\?=?|\\|\\|=|&&=)$/]',
  'AwaitExpression:not(:function AwaitExpression)',
  'ImportDeclaration[source.value=/promises$/]',
];

export default defineConfig(
  globalIgnores(['dist/', 'native/', 'host/envd/proto/']),
  js.configs.recommended,
  tseslint.configs.recommended,
  { languageOptions: { globals: nodeGlobals } },
  {
    files: SOURCE_FOLDERS.map((folder) => `${folder}/**/*.{ts,tsx}`),
    extends: [tseslint.configs.strictTypeChecked],
    languageOptions: { parserOptions: { projectService: true, tsconfigRootDir: import.meta.dirname } },
    plugins: { aenv: { rules: { folders: folderRule } } },
    rules: {
      'aenv/folders': 'error',
      '@typescript-eslint/explicit-module-boundary-types': 'error',
      '@typescript-eslint/no-confusing-void-expression': 'off',
      '@typescript-eslint/no-invalid-void-type': 'off',
      // It cannot see that a flag or an abort signal changes across an `await`.
      '@typescript-eslint/no-unnecessary-condition': 'off',
      '@typescript-eslint/prefer-promise-reject-errors': ['error', { allowThrowingUnknown: true }],
      '@typescript-eslint/require-await': 'off',
      '@typescript-eslint/restrict-template-expressions': ['error', { allowAny: false }],
    },
  },
  { files: ['domain/**'], rules: { 'no-restricted-globals': ['error', 'console', 'fetch', 'process'] } },
  {
    rules: {
      '@typescript-eslint/no-unused-vars': [
        'error',
        { argsIgnorePattern: '^_', varsIgnorePattern: '^_', ignoreRestSiblings: true },
      ],
    },
  },
  {
    files: ['bin/**'],
    rules: {
      'no-restricted-syntax': [
        'error',
        { selector: NEWER_THAN_NODE_12.join(', '), message: 'bin/ has to run on Node 12, which lacks this.' },
      ],
    },
  },
);
