import type { ReactNode } from 'react';
import { Link } from 'react-router';
import { printable } from '../../../util/printable.ts';
import { changed } from '../../ui/params.tsx';
import { NONE } from '../../ui/values.tsx';
import { withPair } from './filter.tsx';

const SHOWN_LENGTH = 200;

interface PairsProps {
  metadata: Record<string, string>;
  /** The filter that a click adds to. */
  params?: URLSearchParams;
  most?: number;
}

/** A sandbox's metadata without aenv's own options. Each pair leads to the sandboxes that have it too. */
export function Pairs({ metadata, params = new URLSearchParams(), most = Infinity }: PairsProps): ReactNode {
  const pairs = Object.entries(metadata).filter(([key]) => !key.startsWith('aenv.'));
  if (pairs.length === 0) return NONE;
  return (
    <div className="pairs">
      {pairs.slice(0, most).map(([key, value]) => {
        const search = changed(params, { metadata: withPair(params.getAll('metadata'), `${key}=${value}`) }).toString();
        return (
          <Link key={key} className="pair" to={{ pathname: '/sandboxes', search }} title={printable(value)}>
            <span>
              <span className="muted">{printable(key.slice(0, SHOWN_LENGTH))}=</span>
              {printable(value.slice(0, SHOWN_LENGTH))}
            </span>
          </Link>
        );
      })}
      {pairs.length > most && <span className="muted">+{pairs.length - most}</span>}
    </div>
  );
}
