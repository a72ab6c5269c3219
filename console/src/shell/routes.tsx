// The server gives the console for the first part of each of these paths (`rest/console.rs`).

import { lazy, Route, Router } from "preact-iso";
import { Administration } from "../pages/admin";
import { Calls } from "../pages/calls";
import { ConnectionPage, Connections, NewConnection } from "../pages/connections";
import { Definitions } from "../pages/definitions";
import { JobPage, Jobs } from "../pages/jobs";
import { Lake, TablePage } from "../pages/lake";
import { Lineage } from "../pages/lineage";
import { Overview } from "../pages/overview";
import { PipelinePage } from "../pages/pipeline";
import { Pipelines } from "../pages/pipelines";
import { Queries, QueryPage } from "../pages/queries";
import { StreamPage, Streams } from "../pages/streams";
import { ViewPage, Views } from "../pages/views";
import { Empty, Page } from "../ui/page";

// The editor is as large as all the rest.
const Sql = lazy(() => import("../pages/sql").then((it) => it.Sql));

const Missing = () => (
  <Page title="Not found">
    <Empty title="There is no such page">
      <a href="/">Go to the overview</a>
    </Empty>
  </Page>
);

export const Routes = () => (
  <Router onRouteChange={() => scrollTo(0, 0)}>
    <Route path="/" component={Overview} />
    <Route path="/sql" component={Sql} />
    <Route path="/pipelines" component={Pipelines} />
    <Route path="/pipelines/:name/:tab?" component={PipelinePage} />
    <Route path="/connections" component={Connections} />
    <Route path="/new-connection/:type?" component={NewConnection} />
    <Route path="/connections/:name" component={ConnectionPage} />
    <Route path="/streams" component={Streams} />
    <Route path="/streams/:name" component={StreamPage} />
    <Route path="/views" component={Views} />
    <Route path="/views/:name" component={ViewPage} />
    <Route path="/lake" component={Lake} />
    <Route path="/lake/:name/:tab?" component={TablePage} />
    <Route path="/lineage/:name?" component={Lineage} />
    <Route path="/definitions/:tab?/:name?" component={Definitions} />
    <Route path="/calls" component={Calls} />
    <Route path="/queries" component={Queries} />
    <Route path="/queries/:id" component={QueryPage} />
    <Route path="/jobs" component={Jobs} />
    <Route path="/jobs/:name" component={JobPage} />
    <Route path="/admin/:tab?" component={Administration} />
    <Route default component={Missing} />
  </Router>
);
