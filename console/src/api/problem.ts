/** Lines and columns from 1, the end excluded. */
export type Span = [[number, number], [number, number]];

/** What the server has refused. The status is 0 if it could not be reached. */
export class Problem extends Error {
  readonly status: number;
  readonly help?: string;
  readonly span?: Span;

  constructor(said: { status: number; detail: string; help?: string; span?: Span }) {
    super(said.detail);
    this.status = said.status;
    this.help = said.help;
    this.span = said.span;
  }

  static async of(response: Response): Promise<Problem> {
    const said = await response.json().catch(() => ({}));
    return new Problem({ detail: `the server answers ${response.status}`, ...said, status: response.status });
  }
}

export const hasStatus = (error: unknown, ...statuses: number[]) =>
  error instanceof Problem && statuses.includes(error.status);

/** A proxy in front answers in its place. */
export const isOutage = (error: unknown) => hasStatus(error, 0, 502, 504);

export function unreachable(): never {
  throw new Problem({ status: 0, detail: "the server can't be reached" });
}
