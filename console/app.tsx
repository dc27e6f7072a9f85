import type { ReactNode } from 'react';
import { Link, Route, Routes } from 'react-router';
import { Hosts } from './screens/admin/hosts.tsx';
import { Keys } from './screens/admin/keys.tsx';
import { Teams } from './screens/admin/teams.tsx';
import { Usage } from './screens/admin/usage.tsx';
import { Overview } from './screens/overview/index.tsx';
import { SandboxScreen } from './screens/sandbox/index.tsx';
import { Sandboxes } from './screens/sandboxes/index.tsx';
import { Snapshots, Templates } from './screens/templates/lists.tsx';
import { TemplateScreen } from './screens/templates/template.tsx';
import { useSession } from './session/context.ts';
import { Screen } from './ui/screen.tsx';
import { Shell } from './ui/shell.tsx';
import { Empty } from './ui/states.tsx';

const forRoot = (title: string): ReactNode => (
  <Screen title={title}>
    <Empty title="This needs the root key" command="aenv env">
      On the server, this command prints it.
    </Empty>
  </Screen>
);

export function App(): ReactNode {
  const { isRoot, seesHosts } = useSession().identity;
  return (
    <Routes>
      <Route element={<Shell />}>
        <Route index element={<Overview />} />
        <Route path="sandboxes" element={<Sandboxes />} />
        <Route path="sandboxes/:id/:tab?" element={<SandboxScreen />} />
        <Route path="templates" element={<Templates />} />
        <Route path="templates/:id" element={<TemplateScreen kind="template" />} />
        <Route path="snapshots" element={<Snapshots />} />
        <Route path="snapshots/:id" element={<TemplateScreen kind="snapshot" />} />
        <Route path="usage" element={<Usage />} />
        <Route path="hosts" element={seesHosts ? <Hosts /> : forRoot('Hosts')} />
        <Route path="teams" element={isRoot ? <Teams /> : forRoot('Teams')} />
        <Route path="keys" element={isRoot ? <Keys /> : forRoot('Keys')} />
        <Route
          path="*"
          element={
            <Screen title="Not found">
              <Empty title="The console has no such page">
                <Link to="/">Go to the overview</Link>
              </Empty>
            </Screen>
          }
        />
      </Route>
    </Routes>
  );
}
