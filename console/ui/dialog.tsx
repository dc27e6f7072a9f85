import { type ReactNode, useId, useLayoutEffect, useRef, useState } from 'react';
import { Problem } from './states.tsx';

interface DialogProps {
  title: string;
  onClose: () => void;
  /** Without it, the dialog can only be closed. */
  submit?: { name: string; run: (fields: FormData) => void; danger?: boolean };
  closeName?: string;
  /** The change that it makes. */
  change?: { isPending: boolean; error: unknown };
  children: ReactNode;
}

/** Modal for as long as it is rendered. The browser keeps the focus inside, closes it on Escape, and gives the focus back. */
export function Dialog({ title, onClose, submit, closeName, change, children }: DialogProps): ReactNode {
  const [dialog, titleId] = [useRef<HTMLDialogElement>(null), useId()];
  useLayoutEffect(() => {
    const element = dialog.current;
    element?.showModal();
    return () => element?.close();
  }, [dialog]);
  return (
    <dialog ref={dialog} aria-labelledby={titleId} onClose={onClose}>
      <form
        onSubmit={(event) => {
          event.preventDefault();
          if (!change?.isPending) submit?.run(new FormData(event.currentTarget));
        }}
      >
        <h2 id={titleId}>{title}</h2>
        {children}
        <Problem error={change?.error} />
        <div className="row end">
          <button type="button" onClick={onClose}>
            {closeName ?? (submit ? 'Cancel' : 'Close')}
          </button>
          {submit && (
            <button className={submit.danger ? 'primary danger' : 'primary'} aria-disabled={change?.isPending}>
              {change?.isPending && <span className="spinner" />}
              {submit.name}
            </button>
          )}
        </div>
      </form>
    </dialog>
  );
}

interface OpenerProps {
  name: string;
  /** For those who cannot see which row it is in. */
  label?: string;
  className?: string;
  children: (close: () => void) => ReactNode;
}

/** A button that opens a dialog. */
export function Opener({ name, label, className, children }: OpenerProps): ReactNode {
  const [isOpen, setOpen] = useState(false);
  return (
    <>
      <button className={className} aria-label={label} aria-haspopup="dialog" onClick={() => setOpen(true)}>
        {name}
      </button>
      {isOpen && children(() => setOpen(false))}
    </>
  );
}

export function textIn(fields: FormData, name: string): string {
  const value = fields.get(name);
  return typeof value === 'string' ? value.trim() : '';
}
