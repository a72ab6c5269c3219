//! Subqueries over `y`, in a query over `x`.

use super::query::{Generator, columns_of, named};

impl Generator {
    pub fn subquery(&self, below: usize) -> String {
        let ([outer, inner], mut values) = (self.pair(below), columns_of("x"));
        let test = self.test(&inner);
        let condition = match self.dice.below(12) {
            0 | 1 => {
                values[2] = self.scalar(&inner);
                self.dice.pick(&["true".into(), self.condition("x")])
            }
            2 => format!("{test} OR {}", self.condition("x")),
            3 => format!("{test} AND {}", self.condition("x")),
            4 => format!("NOT ({test} {} {})", self.dice.pick(&["AND", "OR"]), self.condition("x")),
            5 => {
                let other = self.test(&self.relation(0));
                format!("{test} {} {other}", self.dice.pick(&["AND", "OR"]))
            }
            _ => test,
        };
        format!("SELECT {} FROM {outer} x WHERE {condition}", named(values))
    }

    /// A subquery's `FROM` and `WHERE`.
    fn rows(&self, inner: &str, correlated: usize, further: usize) -> String {
        let mut conditions = Vec::new();
        conditions.extend(self.dice.chance(correlated).then(|| self.equality("y", "x")));
        conditions.extend(self.dice.chance(further).then(|| self.further_condition("y", "x")));
        conditions.extend(self.dice.chance(35).then(|| self.condition("y")));
        match conditions.join(" AND ") {
            all if all.is_empty() => format!("FROM {inner} y"),
            all => format!("FROM {inner} y WHERE {all}"),
        }
    }

    fn scalar(&self, inner: &str) -> String {
        if self.dice.chance(15) {
            let (rows, order) = (self.rows(inner, 50, 15), self.total_order("y"));
            return format!("(SELECT {} {rows} ORDER BY {order} LIMIT 1)", self.column("y"));
        }
        format!("(SELECT {} {})", self.aggregate_call("y", ""), self.rows(inner, 55, 10))
    }

    fn test(&self, inner: &str) -> String {
        let (not, value) = (self.dice.maybe(50, "NOT "), self.number("x"));
        let elements = |correlated, further| {
            format!("(SELECT {} {})", self.number("y"), self.rows(inner, correlated, further))
        };
        match self.dice.below(10) {
            0..3 => format!("{not}EXISTS (SELECT 1 {})", self.rows(inner, 80, 35)),
            3..6 => format!("{value} {not}IN {}", elements(40, 15)),
            6 => {
                let (comparison, quantifier) = (self.comparison(), self.dice.pick(&["ANY", "ALL"]));
                format!("{value} {comparison} {quantifier} {}", elements(25, 0))
            }
            _ => format!("{value} {} {}", self.comparison(), self.scalar(inner)),
        }
    }
}
