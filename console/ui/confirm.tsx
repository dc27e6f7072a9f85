import type { ReactNode } from 'react';
import type { Api } from '../api/client.ts';
import { useChange } from '../api/hooks.ts';
import { Dialog, Opener } from './dialog.tsx';

interface ConfirmProps {
  /** The verb on both buttons. */
  name: string;
  subject: string;
  change: (api: Api) => Promise<unknown>;
  /** What follows from it. */
  children: ReactNode;
}

function Question({ name, subject, change: run, children, close }: ConfirmProps & { close: () => void }): ReactNode {
  const change = useChange(run);
  const submit = { name, danger: true, run: () => change.mutate(undefined, { onSuccess: close }) };
  return (
    <Dialog title={`${name} ${subject}?`} onClose={close} submit={submit} change={change}>
      <p>{children}</p>
    </Dialog>
  );
}

/** A button for a change that is hard to undo. */
export const Confirm = (props: ConfirmProps): ReactNode => (
  <Opener name={props.name} label={`${props.name} ${props.subject}`} className="danger">
    {(close) => <Question {...props} close={close} />}
  </Opener>
);
