/**
 * What every guest sees of its network. The values are the same for all machines on all hosts, because a snapshot
 * carries them in its memory. Changing one breaks every stored snapshot.
 */
export const GUEST_NETWORK = {
  address: '169.254.0.21',
  /** The router, the name server, and the address that the host's connections come from. */
  gateway: '169.254.0.22',
  prefixLength: 30,
  mac: '02:ae:00:00:00:01',
  gatewayMac: '02:ae:00:00:00:02',
  /** The tap device in the machine's network namespace. */
  tap: 'tap0',
} as const;

/** Where the guest agent listens. */
export const AGENT_PORT = 49982;

/** The gateway's port for volumes. */
export const VOLUME_PORT = 2049;

/** The port that E2B clients name for commands and files. The host serves it; nothing in the guest listens there. */
export const ENVD_PORT = 49983;

/** Where E2B's code-interpreter SDKs expect their server, which `templates/interpreter/` holds. */
export const INTERPRETER_PORT = 49999;

/** Tells a template's start command from the commands of a sandbox's user. */
export const START_COMMAND_TAG = 'aenv-start-command';

/** The lowest version that opens every feature gate in the E2B SDKs. */
export const ENVD_VERSION = '0.6.4';

/** The line with which the interpreter's clients are told that a run has failed. */
export const errorLine = (name: string, value: string): string =>
  `${JSON.stringify({ type: 'error', name, value, traceback: '' })}\n`;
