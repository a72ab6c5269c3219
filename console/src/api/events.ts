import { type EventSourceMessage, EventSourceParserStream } from "eventsource-parser/stream";
import { Problem } from "./problem";

/** Gives each server-sent event to `take`, until the server ends them. An `error` event is thrown. */
export async function follow(response: Response, take: (event: EventSourceMessage) => void): Promise<void> {
  const events = response.body
    ?.pipeThrough(new TextDecoderStream())
    .pipeThrough(new EventSourceParserStream());
  const reader = events?.getReader();
  for (let next = await reader?.read(); next?.value; next = await reader?.read()) {
    if (next.value.event === "error") throw new Problem(JSON.parse(next.value.data));
    take(next.value);
  }
}
