/** Of the package, the server, the CLI and the native programs. A test keeps them equal. */
export const VERSION = '0.2.0';

/** In the API server's answers to those who have a key. */
export const VERSION_HEADER = 'x-aenv-version';
