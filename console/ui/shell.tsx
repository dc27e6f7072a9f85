import { Component, type ReactNode, useEffect, useRef } from 'react';
import { NavLink, Outlet, useLocation } from 'react-router';
import { useSession } from '../session/context.ts';
import { Icon, type IconName, Logo } from './icons.tsx';
import { Failure } from './states.tsx';
import { ThemePicker } from './theme.tsx';

const Item = ({ name, children }: { name: IconName; children: string }): ReactNode => (
  <NavLink to={name === 'overview' ? '/' : `/${name}`} end={name === 'overview'}>
    <Icon name={name} />
    {children}
  </NavLink>
);

/** A screen that fails to render leaves the rest of the console working. */
class Boundary extends Component<{ children: ReactNode }, { error?: unknown }> {
  override state: { error?: unknown } = {};

  static getDerivedStateFromError(error: unknown): { error: unknown } {
    return { error };
  }

  override render(): ReactNode {
    const { error } = this.state;
    if (error === undefined) return this.props.children;
    return <Failure error={error} retry={() => this.setState({ error: undefined })} />;
  }
}

export function Shell(): ReactNode {
  const { identity, signOut } = useSession();
  const main = useRef<HTMLElement>(null);
  /** Without a sandbox's tab. */
  const screen = useLocation().pathname.split('/').slice(0, 3).join('/');
  useEffect(() => {
    scrollTo(0, 0);
    // As after the load of a page, the keyboard goes on from the new screen, unless that has taken the focus itself.
    if (!main.current?.contains(document.activeElement)) main.current?.focus({ preventScroll: true });
  }, [screen]);

  return (
    <div className="shell">
      <header className="sidebar">
        <button className="skip" onClick={() => main.current?.focus()}>
          Skip to the content
        </button>
        <div className="brand">
          <Logo /> aenv
        </div>
        <nav aria-label="Console">
          <Item name="overview">Overview</Item>
          <Item name="sandboxes">Sandboxes</Item>
          <Item name="templates">Templates</Item>
          <Item name="snapshots">Snapshots</Item>
          <Item name="usage">Usage</Item>
          {identity.seesHosts && <span className="nav-title">Administration</span>}
          {identity.seesHosts && <Item name="hosts">Hosts</Item>}
          {identity.isRoot && <Item name="teams">Teams</Item>}
          {identity.isRoot && <Item name="keys">Keys</Item>}
        </nav>
        <div className="account">
          <div className="who">
            <strong>{identity.isRoot ? 'Root key' : identity.key}</strong>
            <span className="muted">
              {identity.isRoot ? 'All teams' : `Team ${identity.team}`}
              {identity.readOnly && ' · read-only'}
            </span>
          </div>
          <ThemePicker />
          <button onClick={signOut}>Sign out</button>
        </div>
      </header>
      <main ref={main} tabIndex={-1}>
        <Boundary key={screen}>
          <Outlet />
        </Boundary>
      </main>
    </div>
  );
}
