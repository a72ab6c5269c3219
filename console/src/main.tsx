import "./styles/base.css";
import "./styles/shell.css";
import "./styles/parts.css";
import "./styles/data.css";
import "./styles/graph.css";
import "uplot/dist/uPlot.min.css";
import { QueryClientProvider } from "@tanstack/preact-query";
import { render } from "preact";
import { LocationProvider } from "preact-iso";
import { cache } from "./api/queries";
import { App } from "./shell/app";

render(
  <QueryClientProvider client={cache}>
    <LocationProvider scope={/^\/(?!api\/|assets\/)/}>
      <App />
    </LocationProvider>
  </QueryClientProvider>,
  document.body,
);
