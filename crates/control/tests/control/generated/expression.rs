//! Expressions over the columns of the relation called `of`. None can fail, and none depends on the
//! order of rows or on rounding.

use itertools::Itertools;

use super::query::Generator;

pub const NUMBERS: [&str; 3] = ["id", "k", "v"];

impl Generator {
    pub fn column(&self, of: &str) -> String {
        format!("{of}.{}", self.dice.pick(&["id", "k", "k", "v", "v"]))
    }

    pub fn number(&self, of: &str) -> String {
        let (column, small) = (self.column(of), self.dice.within(0..=3));
        match self.dice.below(20) {
            0 | 1 => format!("{column} % {}", small + 2),
            2 => format!("{column} + {}", self.column(of)),
            3 => format!("coalesce({column}, {small})"),
            4 => format!("nullif({column}, {small})"),
            5 => format!("CASE WHEN {} THEN {column} ELSE {small} END", self.condition(of)),
            _ => column,
        }
    }

    pub fn comparison(&self) -> &'static str {
        self.dice.pick(&["<", "<=", ">", ">=", "<>", "="])
    }

    pub fn condition(&self, of: &str) -> String {
        let (dice, column) = (&self.dice, self.column(of));
        match dice.below(12) {
            0 => format!("{column} IS NULL"),
            1 => format!("{column} IS NOT NULL"),
            2 => format!("{of}.s {} 'a'", self.comparison()),
            3 => format!("{column} {}IN (0, 1, 3)", dice.maybe(50, "NOT ")),
            4 | 5 => format!("({} OR {})", self.condition(of), self.condition(of)),
            6 => format!("{column} {} {}", self.comparison(), self.column(of)),
            7 => format!("{column} % 2 = {}", dice.below(2)),
            _ => format!("{column} {} {}", dice.pick(&["<", ">=", "<>"]), dice.within(1..=4)),
        }
    }

    pub fn maybe_where(&self, percent: usize, of: &str) -> String {
        self.dice.maybe(percent, format!(" WHERE {}", self.condition(of)))
    }

    /// A condition on two relations, other than an equality.
    pub fn further_condition(&self, left: &str, right: &str) -> String {
        let (a, b) = (self.number(left), self.number(right));
        match self.dice.below(8) {
            0 => self.condition(left),
            1 => self.condition(right),
            2 => format!("({a} = {b} OR {})", self.condition(right)),
            3 => format!("({a} + {b}) % 2 = 0"),
            _ => format!("{a} {} {b}", self.dice.pick(&["<", "<=", ">", "<>"])),
        }
    }

    pub fn equality(&self, left: &str, right: &str) -> String {
        match self.dice.below(10) {
            0 => format!("{left}.s = {right}.s"),
            1 => format!("{left}.id = {right}.id"),
            2 => format!("{left}.k = {right}.id"),
            3 | 4 => format!("{} = {}", self.number(left), self.number(right)),
            _ => format!("{left}.k = {right}.k"),
        }
    }

    /// An aggregate that gives a `BIGINT`. `over` makes it a window function.
    pub fn aggregate_call(&self, of: &str, over: &str) -> String {
        let (dice, value) = (&self.dice, self.number(of));
        let rest = dice.maybe(15, format!(" FILTER (WHERE {})", self.condition(of))) + over;
        let distinct = dice.maybe(if over.is_empty() { 25 } else { 0 }, "DISTINCT ");
        let whole = |it: String| format!("CAST(floor({it} * 12 + 0.0137) AS BIGINT)");
        match dice.below(if over.is_empty() { 21 } else { 15 }) {
            0..3 => format!("count(*){rest}"),
            3 | 4 => format!("count({distinct}{value}){rest}"),
            5..8 => format!("sum({distinct}{value}){rest}"),
            8 | 9 => format!("min({value}){rest}"),
            10 | 11 => format!("max({value}){rest}"),
            12 => whole(format!("avg({distinct}{value}){rest}")),
            13 => whole(format!("sum({distinct}CAST({value} AS DOUBLE) / 4){rest}")),
            14 => {
                let function = dice.pick(&["sum", "avg", "max"]);
                whole(format!("{function}(CAST({value} AS DECIMAL(14, 2))){rest}"))
            }
            15 => format!("count({distinct}{of}.s){rest}"),
            16 => whole(format!("median({distinct}CAST({value} AS DOUBLE)){rest}")),
            17 => format!("{}({value}){rest}", dice.pick(&["bit_or", "bit_and", "bit_xor"])),
            18 => {
                let function = dice.pick(&["bool_and", "bool_or"]);
                format!("CAST({function}({}){rest} AS BIGINT)", self.condition(of))
            }
            19 => whole(format!("var_pop({value}){rest}")),
            _ => {
                let function = dice.pick(&["first_value", "last_value"]);
                format!("{function}({value} ORDER BY {}){rest}", self.total_order(of))
            }
        }
    }

    pub fn text_aggregate_call(&self, of: &str) -> String {
        match self.dice.below(8) {
            0 => format!("left(string_agg({of}.s, '/' ORDER BY {of}.s), 40)"),
            1 => format!("array_to_string(array_agg({of}.v ORDER BY {of}.v DESC), '/')"),
            _ => format!("{}({of}.s)", self.dice.pick(&["min", "max"])),
        }
    }

    fn sort_key(&self, value: String) -> String {
        let direction = self.dice.pick(&["", " DESC"]);
        format!("{value}{direction} NULLS {}", self.dice.pick(&["FIRST", "LAST"]))
    }

    /// An order with ties.
    pub fn order(&self, of: &str) -> String {
        let keys = self.dice.some(1..=2, &[self.number(of), format!("{of}.v"), format!("{of}.s")]);
        keys.into_iter().unique().map(|it| self.sort_key(it)).join(", ")
    }

    /// An order in which only equal rows tie, but for their times.
    pub fn order_of_values(&self, of: &str) -> String {
        let columns = self.dice.some(4..=4, &["id", "k", "v", "s"]);
        columns.into_iter().map(|it| self.sort_key(format!("{of}.{it}"))).join(", ")
    }

    /// An order in which only equal rows tie.
    pub fn total_order(&self, of: &str) -> String {
        format!("{}, {}", self.order_of_values(of), self.sort_key(format!("{of}.ts")))
    }

    /// A call over `window`, that gives a `BIGINT`. Only if its order `is_total` may it tell tied
    /// rows apart.
    pub fn window_call(&self, of: &str, window: &str, is_total: bool) -> String {
        let (dice, value) = (&self.dice, self.number(of));
        let (few, more) = (dice.within(1..=2), dice.within(2..=4));
        let frame = |units: &str| {
            let (start, end) = dice.pick(&[
                ("UNBOUNDED PRECEDING".to_owned(), "CURRENT ROW".to_owned()),
                (format!("{few} PRECEDING"), "CURRENT ROW".to_owned()),
                (format!("{more} PRECEDING"), format!("{few} PRECEDING")),
                (format!("{more} PRECEDING"), format!("{few} FOLLOWING")),
                ("CURRENT ROW".to_owned(), "UNBOUNDED FOLLOWING".to_owned()),
            ]);
            format!(" OVER ({window} {units} BETWEEN {start} AND {end})")
        };
        let over = format!(" OVER ({window})");
        match dice.below(if is_total { 14 } else { 6 }) {
            0 | 1 => format!("CAST({}(){over} AS BIGINT)", dice.pick(&["rank", "dense_rank"])),
            2 => {
                let function = dice.pick(&["percent_rank", "cume_dist"]);
                format!("CAST(floor({function}(){over} * 12 + 0.0137) AS BIGINT)")
            }
            3 => self.aggregate_call(of, &frame("GROUPS")),
            4 | 5 => self.aggregate_call(of, &over),
            6 => format!("CAST(row_number(){over} AS BIGINT)"),
            7 => format!("CAST(ntile({more}){over} AS BIGINT)"),
            8 | 9 => {
                let rest = dice.pick(&["", ", 2", ", 1, -1"]);
                format!("{}({value}{rest}){over}", dice.pick(&["lag", "lag", "lead"]))
            }
            10 => {
                format!("{}({value}){}", dice.pick(&["first_value", "last_value"]), frame("ROWS"))
            }
            _ => self.aggregate_call(of, &frame("ROWS")),
        }
    }
}
