//! Operators on event time. Over rows that change, the same SQL is kept current instead.

use super::query::{Generator, Input, columns_of, named};

fn seconds(count: i64) -> String {
    format!("INTERVAL '{count} seconds'")
}

impl Generator {
    pub fn timed(&self, below: usize) -> String {
        self.uses_time.set(true);
        self.define(match self.dice.below(20) {
            0..6 => self.aggregate(&self.windowed(below)),
            6 => self.grouping_sets(&self.windowed(below)),
            7 | 8 => self.top(&self.windowed(below)),
            9 => self.over(&self.windowed(below)),
            10 | 11 => self.window_join(below),
            12..15 => self.interval_join(below),
            15 | 16 => self.asof(below),
            _ => self.over_time(below),
        })
    }

    /// A relation whose rows all have a time, as a window needs.
    fn with_times(&self, operators: usize) -> String {
        let (relation, more) = (self.relation(operators), self.condition("x"));
        let more = self.dice.maybe(15, format!(" AND {more}"));
        self.define(format!("SELECT * FROM {relation} x WHERE x.ts IS NOT NULL{more}"))
    }

    /// A window function, and its arguments after the time.
    fn window(&self) -> (&'static str, String) {
        let (dice, size) = (&self.dice, self.dice.within(1..=6));
        match dice.below(7) {
            0..3 => ("tumble", seconds(size)),
            3 | 4 => (
                "hop",
                format!(
                    "{}, {}",
                    seconds(dice.within(size / 3 + 1..=size.max(2))),
                    seconds(size + 1)
                ),
            ),
            _ => {
                let keys = dice.pick(&["", ", k", ", k", ", k, s"]);
                let limit = dice.maybe(25, format!(", max_length => {}", seconds(size + 2)));
                ("session", format!("{}{keys}{limit}", seconds(size.min(3))))
            }
        }
    }

    /// Rows with a window's edges, or with a time that may be the edge of an earlier window.
    fn windowed(&self, below: usize) -> Input {
        if below > 0 && self.dice.chance(35) {
            let from = format!("{} x", self.relation(below));
            return Input { from, edges: vec!["x.ts".into()], time: "x.ts".into() };
        }
        let (relation, (function, rest)) = (self.with_times(below), self.window());
        let edges = ["x.window_start".to_owned(), "x.window_end".to_owned()];
        let edges = self.dice.some(if self.dice.chance(75) { 2..=2 } else { 1..=1 }, &edges);
        let from = format!("{function}({relation}, ts, {rest}) x{}", self.maybe_where(15, "x"));
        Input { from, time: self.dice.pick(&edges), edges }
    }

    fn window_join(&self, below: usize) -> String {
        let ((function, rest), left) = (self.window(), self.dice.below(below + 1));
        let edge = self.dice.pick(&["x.window_start", "x.window_end"]).to_owned();
        let sides = [left, below - left].map(|operators| {
            let from = format!("{function}({}, ts, {rest}) x", self.with_times(operators));
            self.define(match self.dice.chance(40) {
                true => {
                    self.aggregate(&Input { from, edges: vec![edge.clone()], time: edge.clone() })
                }
                false => format!("SELECT x.id, x.k, x.v, x.s, {edge} AS ts FROM {from}"),
            })
        });
        self.join(sides, Some("x.ts = y.ts".into()))
    }

    fn interval_join(&self, below: usize) -> String {
        let shifted = |by: i64| match by {
            0 => "x.ts".to_owned(),
            ..0 => format!("x.ts - {}", seconds(-by)),
            _ => format!("x.ts + {}", seconds(by)),
        };
        let from = self.dice.within(-5..=2);
        let (from, to) = (shifted(from), shifted(from + self.dice.within(0..=7)));
        let on = self.dice.pick(&[
            format!("y.ts BETWEEN {from} AND {to}"),
            format!("y.ts > {from} AND {to} >= y.ts"),
            format!("{from} <= y.ts AND y.ts < {to}"),
        ]);
        self.join(self.pair(below), Some(on))
    }

    fn asof(&self, below: usize) -> String {
        let ([left, right], dice) = (self.pair(below), &self.dice);
        let (outer, keys) =
            (dice.maybe(50, "LEFT "), dice.maybe(75, self.equality("x", "y") + " AND "));
        let (values, comparison) = (named(self.mixed()), dice.pick(&[">=", ">=", ">", "<=", "<"]));
        let filter = self.maybe_where(15, dice.pick(&["x", "y"]));
        format!(
            "SELECT {values} FROM {left} x ASOF {outer}JOIN {right} y ON {keys}x.ts {comparison} y.ts{filter}"
        )
    }

    fn over_time(&self, below: usize) -> String {
        let (dice, relation) = (&self.dice, self.relation(below));
        let by_time = format!("{}ORDER BY x.ts", self.partition(&[]));
        let total = format!("{by_time}, {}", self.order_of_values("x"));
        let kind = dice.below(5);
        let call = || match kind {
            0 => self.window_call("x", &by_time, false),
            1 => {
                let start = seconds(dice.within(2..=5));
                let end = dice.pick(&["CURRENT ROW".into(), format!("{} PRECEDING", seconds(1))]);
                let over = format!(" OVER ({by_time} RANGE BETWEEN {start} PRECEDING AND {end})");
                self.aggregate_call("x", &over)
            }
            _ => self.window_call("x", &total, true),
        };
        let mut values = columns_of("x");
        for column in dice.some(1..=2, &[0, 2]) {
            values[column] = call();
        }
        format!("SELECT {} FROM {relation} x", named(values))
    }
}
