import type { ReactNode } from 'react';
import type { Paging } from '../api/hooks.ts';

interface Column<Row> {
  name: string;
  cell: (row: Row) => ReactNode;
  /** `wide` takes the spare room and may wrap. `minor` is left out of a narrow window. `actions` has no heading. */
  kind?: 'number' | 'wide' | 'minor' | 'actions';
}

interface TableProps<Row> {
  label: string;
  rows: Row[];
  keyOf: (row: Row) => string;
  /** Those that are false are left out. */
  columns: (Column<Row> | false)[];
}

export function Table<Row>({ label, rows, keyOf, columns }: TableProps<Row>): ReactNode {
  const shown = columns.filter((column) => column !== false);
  return (
    <div className="scroller">
      <table aria-label={label}>
        <thead>
          <tr>
            {shown.map(({ name, kind }) => (
              <th key={name} scope="col" className={kind}>
                <span className={kind === 'actions' ? 'unseen' : undefined}>{name}</span>
              </th>
            ))}
          </tr>
        </thead>
        <tbody>
          {rows.map((row) => (
            <tr key={keyOf(row)}>
              {shown.map(({ name, kind, cell }) => (
                <td key={name} className={kind} data-name={name}>
                  {cell(row)}
                </td>
              ))}
            </tr>
          ))}
        </tbody>
      </table>
    </div>
  );
}

/** The buttons keep the focus at the list's ends, which disabled ones would lose. */
export const Pager = ({
  previous,
  next,
  names = ['Previous', 'Next'],
}: Paging & { names?: [string, string] }): ReactNode =>
  (previous ?? next) && (
    <div className="pager">
      <button aria-disabled={!previous} onClick={previous}>
        {names[0]}
      </button>
      <button aria-disabled={!next} onClick={next}>
        {names[1]}
      </button>
    </div>
  );
