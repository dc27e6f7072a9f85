import { type ReactNode, useState } from 'react';
import { messageOf } from '../../util/errors.ts';
import { Api, hasStatus } from '../api/client.ts';
import { Logo } from '../ui/icons.tsx';
import { Command } from '../ui/states.tsx';

const WRONG_KEY = 'The server does not know that key.';

/** Whether a header can carry it. */
export const isPlausible = (key: string | undefined): boolean => /^[ -~]{1,1024}$/.test(key ?? '');

export function SignIn({ notice, onKey }: { notice?: string; onKey: (key: string) => void }): ReactNode {
  const [problem, setProblem] = useState(notice);
  const [isChecking, setChecking] = useState(false);

  async function submit(form: HTMLFormElement): Promise<void> {
    const key = (form.querySelector('input')?.value ?? '').trim();
    if (!isPlausible(key)) return setProblem(WRONG_KEY);
    setChecking(true);
    try {
      await new Api(key, () => undefined).fetch('/whoami');
      onKey(key);
    } catch (error) {
      setProblem(hasStatus(error, 401) ? WRONG_KEY : messageOf(error));
      setChecking(false);
    }
  }

  return (
    <main className="gate">
      <title>Sign in · aenv</title>
      <form
        className="card sign-in"
        onSubmit={(event) => {
          event.preventDefault();
          void submit(event.currentTarget);
        }}
      >
        <h1 className="brand">
          <Logo /> Sign in to aenv
        </h1>
        <label className="field">
          API key
          {/* A browser does not save a one-time code, and so cannot fill it into another page of this origin. */}
          <input type="password" autoComplete="one-time-code" placeholder="e2b_…" required autoFocus />
        </label>
        {problem && (
          <p className="notice bad" role="alert">
            {problem}
          </p>
        )}
        <button className="primary" disabled={isChecking}>
          {isChecking ? 'Signing in…' : 'Sign in'}
        </button>
        <p className="muted">
          You will see what the key can see. It stays in this tab. On the server, this command prints the root key as{' '}
          <code>E2B_API_KEY</code>:
        </p>
        <Command text="aenv env" />
      </form>
    </main>
  );
}
