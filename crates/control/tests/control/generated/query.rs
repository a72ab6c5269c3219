//! Generates a query as a chain of CTEs. Every relation has the columns of the tables, so any
//! operator can follow any other.

use std::cell::{Cell, RefCell};

use itertools::Itertools;

use super::dice::Dice;
use super::expression::NUMBERS;
use super::input::{Kind, TABLES};

pub const COLUMNS: [&str; 5] = ["id", "k", "v", "s", "ts"];

pub struct Query {
    pub sql: String,
    /// Some of its rows may wait for the watermark, so it is only compared at the end.
    pub waits: bool,
    pub joins: usize,
}

pub struct Generator {
    pub dice: Dice,
    tables: Vec<&'static str>,
    /// How many of a hundred operators are on event time.
    pub timed_share: usize,
    definitions: RefCell<Vec<String>>,
    pub uses_time: Cell<bool>,
    pub joins: Cell<usize>,
}

/// What an operator reads, under the name `x`.
pub struct Input {
    pub from: String,
    /// The window's edges, by which every group and partition is split too.
    pub edges: Vec<String>,
    /// What becomes the result's `ts`.
    pub time: String,
}

impl Query {
    pub fn new(dice: Dice) -> Self {
        use Kind::{Appended, Keyed, Keyless};
        let (kinds, timed_share) = dice.pick::<(&[Kind], _)>(&[
            (&[Appended], 0),
            (&[Appended], 70),
            (&[Appended], 90),
            (&[Keyed], 10),
            (&[Keyless], 10),
            (&[Keyed, Keyless], 0),
            (&[Appended, Keyed, Keyless], 10),
        ]);
        let tables = TABLES.iter().filter(|it| kinds.contains(&it.1)).map(|it| it.0).collect();
        let (definitions, uses_time, joins) = Default::default();
        let it = Generator { dice, tables, timed_share, definitions, uses_time, joins };
        let last = it.relation(it.dice.pick(&[1, 1, 1, 2, 2, 2, 3, 3, 4]));
        let columns = it.dice.some(if it.dice.chance(50) { 5..=5 } else { 1..=4 }, &COLUMNS);
        let sql = format!(
            "WITH {}\nSELECT {} FROM {last} x{}",
            it.definitions.take().join(",\n"),
            columns.join(", "),
            it.maybe_where(10, "x")
        );
        let waits = it.uses_time.get() && kinds.contains(&Appended);
        Self { sql, waits, joins: it.joins.get() }
    }
}

/// A select list that gives these values the usual names.
pub fn named(values: [String; 5]) -> String {
    values.iter().zip(COLUMNS).map(|(value, name)| format!("{value} AS {name}")).join(", ")
}

pub fn columns_of(relation: &str) -> [String; 5] {
    COLUMNS.map(|it| format!("{relation}.{it}"))
}

impl Generator {
    /// The name of a relation that is made with so many operators.
    pub fn relation(&self, operators: usize) -> String {
        let Some(below) = operators.checked_sub(1) else {
            return self.dice.pick(&self.tables).to_owned();
        };
        if self.dice.chance(self.timed_share) {
            return self.timed(below);
        }
        self.define(match self.dice.below(22) {
            0 => self.row_wise(below),
            1..5 => self.aggregate(&self.input(below)),
            5 => self.grouping_sets(&self.input(below)),
            6 => self.distinct(below),
            7..12 => self.join(self.pair(below), None),
            12..16 => self.subquery(below),
            16 | 17 => self.set_operation(below),
            18 | 19 => self.top(&self.input(below)),
            20 => self.limit(below),
            _ => self.over(&self.input(below)),
        })
    }

    pub fn define(&self, query: String) -> String {
        let mut definitions = self.definitions.borrow_mut();
        let name = format!("r{}", definitions.len() + 1);
        definitions.push(format!("{name} AS ({query})"));
        name
    }

    pub fn pair(&self, operators: usize) -> [String; 2] {
        let left = self.dice.below(operators + 1);
        [self.relation(left), self.relation(operators - left)]
    }

    fn input(&self, operators: usize) -> Input {
        let from = format!("{} x{}", self.relation(operators), self.maybe_where(15, "x"));
        Input { from, edges: Vec::new(), time: "x.ts".into() }
    }

    fn row_wise(&self, below: usize) -> String {
        let (mut values, Input { from, .. }) = (columns_of("x"), self.input(below));
        values[self.dice.below(3)] = match self.dice.below(4) {
            0 => format!("unnest([{}, {}])", self.column("x"), self.number("x")),
            _ => self.number("x"),
        };
        format!("SELECT {} FROM {from}", named(values))
    }

    /// Aggregates, but for the columns in `keys`.
    fn groups(&self, keys: &[(usize, String)]) -> [String; 5] {
        std::array::from_fn(|column| match keys.iter().find(|it| it.0 == column) {
            Some((_, key)) => key.clone(),
            None if column < NUMBERS.len() => self.aggregate_call("x", ""),
            None if COLUMNS[column] == "s" => self.text_aggregate_call("x"),
            None => format!("{}(x.ts)", self.dice.pick(&["min", "max"])),
        })
    }

    pub fn aggregate(&self, input: &Input) -> String {
        let keys = [(1, "x.k".into()), (1, "x.k".into()), (2, self.number("x")), (3, "x.s".into())];
        let mut keys = self.dice.some(0..=2, &keys);
        let by = input.edges.iter().chain(keys.iter().map(|it| &it.1)).unique().join(", ");
        keys.extend((!input.edges.is_empty()).then(|| (4, input.time.clone())));
        let having = format!(" HAVING {} {} 2", self.aggregate_call("x", ""), self.comparison());
        format!(
            "SELECT {} FROM {}{}{}",
            named(self.groups(&keys)),
            input.from,
            if by.is_empty() { by } else { format!(" GROUP BY {by}") },
            self.dice.maybe(15, having)
        )
    }

    pub fn grouping_sets(&self, input: &Input) -> String {
        let keys = self.dice.some(2..=2, &[1, 2, 3]);
        let mut keys = keys.into_iter().map(|it| (it, format!("x.{}", COLUMNS[it]))).collect_vec();
        let (a, b) = (keys[0].1.clone(), keys[1].1.clone());
        let sets = self.dice.pick(&[
            format!("ROLLUP ({a}, {b})"),
            format!("CUBE ({a}, {b})"),
            format!("{a}, ROLLUP ({b})"),
            format!("GROUPING SETS (({a}), ({b}))"),
            format!("GROUPING SETS (({a}, {b}), (), ({a}), ({a}))"),
        ]);
        keys.extend(self.dice.chance(50).then(|| (0, format!("CAST(grouping({b}) AS BIGINT)"))));
        keys.extend((!input.edges.is_empty()).then(|| (4, input.time.clone())));
        let by = input.edges.iter().chain([&sets]).join(", ");
        format!("SELECT {} FROM {} GROUP BY {by}", named(self.groups(&keys)), input.from)
    }

    fn distinct(&self, below: usize) -> String {
        let (mut values, Input { from, .. }) = (columns_of("x"), self.input(below));
        if self.dice.chance(30) {
            let (key, order) = (self.column("x"), self.total_order("x"));
            let values = named(values);
            return format!(
                "SELECT DISTINCT ON ({key}) {values} FROM {from} ORDER BY {key}, {order}"
            );
        }
        if self.dice.chance(80) {
            values = self.coarse("x");
        }
        format!("SELECT DISTINCT {} FROM {from}", named(values))
    }

    /// Columns in which many rows are equal.
    fn coarse(&self, of: &str) -> [String; 5] {
        let [id, k, v, s, _] = columns_of(of);
        let s = if self.dice.chance(50) { s } else { "'a'".into() };
        [format!("{id} % 2"), k, format!("{v} % 2"), s, "CAST(NULL AS TIMESTAMP)".into()]
    }

    /// Columns from either side of a join.
    pub fn mixed(&self) -> [String; 5] {
        COLUMNS.map(|name| {
            let side = self.dice.pick(&["x", "y"]);
            match self.dice.below(8) {
                0 if NUMBERS.contains(&name) => self.number(side),
                1 => format!("coalesce(x.{name}, y.{name})"),
                _ => format!("{side}.{name}"),
            }
        })
    }

    pub fn join(&self, [left, right]: [String; 2], on_time: Option<String>) -> String {
        let dice = &self.dice;
        let mut on = Vec::from_iter(on_time);
        on.extend((0..dice.pick(&[0, 1, 1, 1, 1, 2])).map(|_| self.equality("x", "y")));
        on.extend(dice.chance(6).then(|| "(x.v IS NOT DISTINCT FROM y.v)".into()));
        on.extend(dice.chance(40).then(|| self.further_condition("x", "y")));
        let on = if on.is_empty() { "true".into() } else { on.join(" AND ") };
        let (kind, values, visible) = match dice.below(10) {
            0 => (dice.pick(&["LEFT SEMI", "LEFT ANTI"]), columns_of("x"), "x"),
            1 => (dice.pick(&["RIGHT SEMI", "RIGHT ANTI"]), columns_of("y"), "y"),
            _ => {
                self.joins.update(|it| it + 1);
                (
                    dice.pick(&["INNER", "LEFT", "RIGHT", "FULL"]),
                    self.mixed(),
                    dice.pick(&["x", "y"]),
                )
            }
        };
        let (values, filter) = (named(values), self.maybe_where(15, visible));
        format!("SELECT {values} FROM {left} x {kind} JOIN {right} y ON {on}{filter}")
    }

    fn set_operation(&self, below: usize) -> String {
        let operator = self.dice.pick(&["UNION", "UNION", "INTERSECT", "EXCEPT"]);
        let all = self.dice.maybe(50, " ALL");
        let is_coarse = self.dice.chance(if operator == "UNION" { 30 } else { 85 });
        let values = named(if is_coarse { self.coarse("x") } else { columns_of("x") });
        let [left, right] = (self.pair(below))
            .map(|it| format!("SELECT {values} FROM {it} x{}", self.maybe_where(25, "x")));
        format!("{left} {operator}{all} {right}")
    }

    pub fn partition(&self, edges: &[String]) -> String {
        let keys =
            self.dice.some(0..=2, &["x.k".into(), "x.k".into(), "x.s".into(), self.number("x")]);
        match edges.iter().chain(&keys).unique().join(", ") {
            keys if keys.is_empty() => keys,
            keys => format!("PARTITION BY {keys} "),
        }
    }

    pub fn top(&self, input: &Input) -> String {
        let (dice, partition) = (&self.dice, self.partition(&input.edges));
        let (function, order) = match dice.pick(&["row_number", "row_number", "rank", "dense_rank"])
        {
            function @ "row_number" => (function, self.total_order("x")),
            function => (function, self.order("x")),
        };
        let numbered = self.define(format!(
            "SELECT x.id, x.k, x.v, x.s, {} AS ts, {function}() OVER ({partition}ORDER BY {order}) AS n FROM {}",
            input.time, input.from
        ));
        let mut values = columns_of("x");
        if dice.chance(50) {
            values[dice.pick(&[0, 2])] = "CAST(x.n AS BIGINT)".into();
        }
        let wanted = dice.pick(&["= 1", "= 1", "<= 1", "<= 2", "< 4", "= 2", "BETWEEN 2 AND 3"]);
        let further = dice.maybe(15, format!(" AND {}", self.condition("x")));
        format!("SELECT {} FROM {numbered} x WHERE x.n {wanted}{further}", named(values))
    }

    fn limit(&self, below: usize) -> String {
        let limit = format!(" LIMIT {}", self.dice.pick(&[0, 1, 1, 2, 3, 3, 5, 9]));
        let offset = format!(" OFFSET {}", self.dice.within(1..=3));
        let (from, order) = (self.input(below).from, self.total_order("x"));
        let range = self.dice.pick(&[limit.clone(), limit.clone(), limit + &offset, offset]);
        format!("SELECT {} FROM {from} ORDER BY {order}{range}", named(columns_of("x")))
    }

    pub fn over(&self, input: &Input) -> String {
        let (dice, partition) = (&self.dice, self.partition(&input.edges));
        let is_total = dice.chance(60);
        let order = if is_total { self.total_order("x") } else { self.order("x") };
        let window = format!("{partition}ORDER BY {order}");
        let mut values = columns_of("x");
        values[2] = self.window_call("x", &window, is_total);
        let other = self.partition(&input.edges);
        values[0] = match dice.below(5) {
            0 => self.window_call("x", &window, is_total),
            1 => self.aggregate_call("x", &format!(" OVER ({other})")),
            2 => self.window_call("x", &format!("{other}ORDER BY {}", self.order("x")), false),
            _ => "x.id".into(),
        };
        values[4].clone_from(&input.time);
        format!("SELECT {} FROM {}", named(values), input.from)
    }
}
