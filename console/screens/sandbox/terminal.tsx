import { type ReactNode, useEffect, useRef, useState } from 'react';
import { messageOf } from '../../../util/errors.ts';
import { type Api, route } from '../../api/client.ts';
import { useChange } from '../../api/hooks.ts';
import { Connection, type Summary } from '../../api/schemas.ts';
import { Shell } from '../../api/shell.ts';
import { useSession } from '../../session/context.ts';
import { Card } from '../../ui/screen.tsx';
import { Empty, Problem } from '../../ui/states.tsx';
import { RESUME_WARNING, resumeEndsInKill } from '../sandboxes/actions.tsx';
import { openTerminal } from './xterm.ts';

/** A browser runs a hidden page's timers once a minute, so the timeout reaches over several. */
const KEEP_ALIVE_MS = 60_000;
const KEPT_SECONDS = 180;

const utf8Of = (text: string): string =>
  Array.from(new TextEncoder().encode(text), (byte) => String.fromCharCode(byte)).join('');

/** Joins a terminal to a new shell, and keeps the sandbox from timing out meanwhile. Returns what ends both. */
function attach(
  api: Api,
  connection: Connection,
  element: HTMLElement,
  on: { leave: () => void; end: (how: string) => void; extended: (failure?: string) => void },
): () => void {
  const { terminal, close } = openTerminal(element, on.leave);
  const shell = new Shell(connection);
  terminal.onData((text) => shell.type(utf8Of(text)));
  terminal.onBinary((binary) => shell.type(binary));
  terminal.onResize((size) => shell.resize(size));

  const refresh = { method: 'POST', body: { duration: KEPT_SECONDS } } as const;
  const extend = (): void =>
    void api
      .fetch(route`/sandboxes/${connection.sandboxID}/refreshes`, refresh)
      .then(() => undefined, messageOf)
      .then(on.extended);
  const timer = setInterval(extend, KEEP_ALIVE_MS);
  extend();
  const show = (bytes: Uint8Array): Promise<void> => new Promise((resolve) => terminal.write(bytes, resolve));
  void shell
    .run({ cols: terminal.cols, rows: terminal.rows }, show)
    .then((status) => `The shell has ended (${status}).`, messageOf)
    .then((how) => {
      clearInterval(timer);
      on.end(how);
    });

  const hangUp = (): void => shell.close();
  addEventListener('pagehide', hangUp);
  return () => {
    removeEventListener('pagehide', hangUp);
    clearInterval(timer);
    hangUp();
    close();
  };
}

function Session({ connection, onClose }: { connection: Connection; onClose: () => void }): ReactNode {
  const { api } = useSession();
  const [screen, button] = [useRef<HTMLDivElement>(null), useRef<HTMLButtonElement>(null)];
  const [ending, setEnding] = useState<string>();
  const [failure, setFailure] = useState<string>();
  useEffect(() => {
    const on = { leave: () => button.current?.focus(), end: setEnding, extended: setFailure };
    return screen.current ? attach(api, connection, screen.current, on) : undefined;
  }, [api, connection, screen, button]);
  return (
    <>
      <div className="card-head">
        <span className="muted" role="status">
          {ending ?? 'The sandbox stays awake while this is open. Shift+Esc moves the focus out.'}
        </span>
        <button ref={button} onClick={onClose}>
          Close the terminal
        </button>
      </div>
      {failure && !ending && (
        <p className="notice warn" role="alert">
          Its timeout could not be extended. {failure}
        </p>
      )}
      <div className="terminal-frame">
        <div ref={screen} />
      </div>
    </>
  );
}

/** Nothing reaches the guest before the user has asked for it. */
export function TerminalTab({ sandbox, isShown }: { sandbox: Summary; isShown: boolean }): ReactNode {
  const { sandboxID: id, state, suspended } = sandbox;
  const { readOnly } = useSession().identity;
  const connect = useChange((api) =>
    state === 'paused'
      ? api.json(route`/v2/sandboxes/${id}/connect`, Connection, { method: 'POST', body: {} })
      : api.json(route`/sandboxes/${id}`, Connection),
  );

  function offer(): ReactNode {
    if (readOnly) return <Empty title="A read-only key cannot open a terminal" />;
    if (state === 'ended') {
      return (
        <Empty title="It has ended" command={sandbox.checkpoints === 'kept' ? `aenv start ${id}@<step>` : undefined}>
          With checkpoints, a new sandbox can start from any step of its timeline.
        </Empty>
      );
    }
    const name =
      state === 'paused'
        ? 'Resume it and open a terminal'
        : suspended
          ? 'Wake it and open a terminal'
          : 'Open a terminal';
    return (
      <div className="state">
        <button
          className="primary"
          aria-disabled={connect.isPending}
          onClick={() => connect.isPending || connect.mutate()}
        >
          {connect.isPending && <span className="spinner" />}
          {name}
        </button>
        <div className="muted">A shell as the template’s user, which is recorded as a step.</div>
        {resumeEndsInKill(sandbox) && <div className="muted">{RESUME_WARNING} An open terminal puts that off.</div>}
        <Problem error={connect.error} />
      </div>
    );
  }

  if (!isShown && !connect.data) return null;
  return (
    <div hidden={!isShown}>
      <Card>{connect.data ? <Session connection={connect.data} onClose={connect.reset} /> : offer()}</Card>
    </div>
  );
}
