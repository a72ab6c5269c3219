export type { Fetch } from "./archive.js";
export { Client, type Produced } from "./client.js";
export type { Change, Row } from "./rows.js";
export type { View, ViewOptions } from "./view.js";
export { type ClientOptions, FreshetError } from "./wire.js";
