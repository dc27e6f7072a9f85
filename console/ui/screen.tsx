import type { ReactNode } from 'react';
import { Link } from 'react-router';

interface ScreenProps {
  title: string;
  /** The list that this is one item of. */
  parent?: { to: string; name: string };
  badges?: ReactNode;
  actions?: ReactNode;
  children: ReactNode;
}

export const Screen = ({ title, parent, badges, actions, children }: ScreenProps): ReactNode => (
  <>
    <title>{`${title} · aenv`}</title>
    <div className="screen-head">
      <div className="row">
        {parent && (
          <Link className="crumb" to={parent.to}>
            {parent.name}
          </Link>
        )}
        <h1 className={parent && 'mono'}>{title}</h1>
        {badges}
      </div>
      <div className="row">{actions}</div>
    </div>
    {children}
  </>
);

export const Card = ({
  title,
  actions,
  children,
}: {
  title?: string;
  actions?: ReactNode;
  children: ReactNode;
}): ReactNode => (
  <section className="card" aria-label={title}>
    {title && (
      <div className="card-head">
        <h2>{title}</h2>
        {actions}
      </div>
    )}
    {children}
  </section>
);

/** Those whose value is undefined or false are left out. */
export const Facts = ({ facts }: { facts: Record<string, ReactNode> }): ReactNode => (
  <dl className="facts">
    {Object.entries(facts)
      .filter(([, value]) => value !== undefined && value !== false)
      .map(([name, value]) => (
        <div key={name}>
          <dt>{name}</dt>
          <dd>{value}</dd>
        </div>
      ))}
  </dl>
);
