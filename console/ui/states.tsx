// What a part of a screen shows while it has no data: loading, empty or failed.
import type { UseQueryResult } from '@tanstack/react-query';
import { type ReactNode, useRef, useState } from 'react';
import { messageOf } from '../../util/errors.ts';
import { hasStatus } from '../api/client.ts';

const Loading = ({ children = 'Loading…' }: { children?: string }): ReactNode => (
  <div className="state loading" role="status">
    <span className="spinner" />
    {children}
  </div>
);

export function Command({ text }: { text: string }): ReactNode {
  const code = useRef<HTMLElement>(null);
  const [isCopied, setCopied] = useState(false);
  async function copy(): Promise<void> {
    try {
      await navigator.clipboard.writeText(text);
      setCopied(true);
    } catch {
      // A page without TLS has no clipboard, so the user's own shortcut has to do it.
      if (code.current) getSelection()?.selectAllChildren(code.current);
    }
  }
  return (
    <div className="command">
      <code ref={code}>{text}</code>
      <button type="button" className="quiet" onClick={() => void copy()} onBlur={() => setCopied(false)}>
        {isCopied ? 'Copied' : 'Copy'}
      </button>
    </div>
  );
}

interface EmptyProps {
  title: string;
  /** What fills the screen. */
  command?: string;
  children?: ReactNode;
}

export const Empty = ({ title, command, children }: EmptyProps): ReactNode => (
  <div className="state">
    <strong>{title}</strong>
    {children && <div className="muted">{children}</div>}
    {command && <Command text={command} />}
  </div>
);

export const Failure = ({ error, retry }: { error: unknown; retry: () => void }): ReactNode => (
  <div className="state failed" role="alert">
    <strong>{hasStatus(error, 404) ? 'Not found' : 'This could not be loaded'}</strong>
    <div className="muted">{messageOf(error)}</div>
    <button onClick={retry}>Try again</button>
  </div>
);

/** The failure of a change, if there is one. */
export const Problem = ({ error }: { error: unknown }): ReactNode =>
  error ? (
    <p className="notice bad" role="alert">
      {messageOf(error)}
    </p>
  ) : null;

interface LoadedProps<T> {
  result: UseQueryResult<T>;
  /** What to say while it loads. */
  waiting?: string;
  children: (data: T) => ReactNode;
}

/** If a later read fails, what came before stays in view, and is marked as old. */
export function Loaded<T>({ result, waiting, children }: LoadedProps<T>): ReactNode {
  const { data, error, refetch, isPlaceholderData } = result;
  if (data === undefined)
    return error ? <Failure error={error} retry={() => void refetch()} /> : <Loading>{waiting}</Loading>;
  return (
    <>
      {isPlaceholderData && (
        <span className="unseen outdated" role="status">
          Loading…
        </span>
      )}
      {error && (
        <p className="notice warn" role="alert">
          This may be out of date. {error.message}
        </p>
      )}
      {children(data)}
    </>
  );
}
