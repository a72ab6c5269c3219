//! Which rows are wanted: for some columns, the stretches in which their values must lie.

use arrow::datatypes::DataType;
use freshet_core::condition::{Comparison, Condition};
use freshet_core::{Error, Result};
use freshet_state::ByteRows;
use itertools::Itertools;

use crate::Layout;
use crate::order::{Edge, Kind, NULL, Order};

const MAX_CONDITIONS: usize = 10_000;
const OPERATORS: [(&str, Comparison); 6] = [
    ("eq", Comparison::Equal),
    ("ne", Comparison::NotEqual),
    ("lt", Comparison::Less),
    ("lte", Comparison::LessOrEqual),
    ("gt", Comparison::Greater),
    ("gte", Comparison::GreaterOrEqual),
];

/// From one edge to a later one.
pub type Span = (Edge, Edge);

#[derive(Clone, Default)]
pub struct Filter(Vec<Restriction>);

#[derive(Clone)]
struct Restriction {
    column: usize,
    /// Its cell in a row.
    place: usize,
    kind: Kind,
    /// In order, and apart.
    spans: Vec<Span>,
}

impl Restriction {
    fn new(layout: &Layout, column: usize, mut spans: Vec<Span>) -> Self {
        let place = layout.place(column);
        let order = Order(&layout.kinds[place..=place]);
        let compare = |a: &Edge, b: &Edge| order.compare_cuts(a.cut(), b.cut());
        spans.sort_by(|a, b| compare(&a.0, &b.0));
        spans.dedup_by(|next, last| {
            let are_joined = compare(&next.0, &last.1).is_le();
            if are_joined && compare(&last.1, &next.1).is_lt() {
                std::mem::swap(&mut last.1, &mut next.1);
            }
            are_joined
        });
        Self { column, place, kind: layout.kinds[place], spans }
    }

    fn order(&self) -> Order<'_> {
        Order(std::slice::from_ref(&self.kind))
    }

    fn narrow(&mut self, other: &Self) {
        let compare = |a: &&Edge, b: &&Edge| other.order().compare_cuts(a.cut(), b.cut());
        let (mut ours, mut theirs, mut both) = (&self.spans[..], &other.spans[..], Vec::new());
        while let (Some(a), Some(b)) = (ours.first(), theirs.first()) {
            let (start, end) =
                (std::cmp::max_by(&a.0, &b.0, compare), std::cmp::min_by(&a.1, &b.1, compare));
            both.extend(compare(&start, &end).is_lt().then(|| (start.clone(), end.clone())));
            if compare(&&a.1, &&b.1).is_le() { ours = &ours[1..] } else { theirs = &theirs[1..] }
        }
        self.spans = both;
    }

    fn admits(&self, cell: &[u8]) -> bool {
        let at = self.spans.partition_point(|it| self.order().is_past(cell, it.1.cut()));
        self.spans.get(at).is_some_and(|it| self.order().is_past(cell, it.0.cut()))
    }
}

fn null_spans(is_null: bool) -> Vec<Span> {
    vec![if is_null {
        (Edge::before(NULL), Edge::after(NULL))
    } else {
        (Edge::after(NULL), Edge::after([]))
    }]
}

/// `None` if the order of the column's cells is not that of SQL.
fn spans(layout: &Layout, column: usize, how: Comparison, cell: Vec<u8>) -> Option<Vec<Span>> {
    let data_type = layout.schema.field(column).data_type();
    let (mut low, mut high) = (Edge::before(cell.clone()), Edge::after(cell));
    if data_type.is_nested() || matches!(data_type, DataType::Interval(_)) {
        return None;
    } else if data_type.is_floating()
        && let [_, rest @ .., sign @ (0 | 0x80)] = &mut low.cells[..]
        && rest.iter().all(|it| *it == 0)
    {
        *sign = 0x80;
        *high.cells.last_mut()? = 0;
    }
    let (least, greatest) = (Edge::after(NULL), Edge::after([]));
    Some(match how {
        Comparison::Equal => vec![(low, high)],
        Comparison::NotEqual => vec![(least, low), (high, greatest)],
        Comparison::Less => vec![(least, low)],
        Comparison::LessOrEqual => vec![(least, high)],
        Comparison::Greater => vec![(high, greatest)],
        Comparison::GreaterOrEqual => vec![(low, greatest)],
    })
}

impl Filter {
    /// Of pairs like `name=ann`, `total.gte=10` and `email.is=null`. Several `=` of one column are alternatives.
    pub fn parse<K: AsRef<str>, V: AsRef<str>>(layout: &Layout, pairs: &[(K, V)]) -> Result<Self> {
        if pairs.len() > MAX_CONDITIONS {
            return Err(Error::invalid(format!(
                "a filter has {MAX_CONDITIONS} conditions at most"
            )));
        }
        let (mut filter, mut choices) = (Self::default(), Vec::<(usize, Vec<Span>)>::new());
        for (key, value) in pairs.iter().map(|it| (it.0.as_ref(), it.1.as_ref())) {
            let (name, operator) =
                key.rsplit_once('.').filter(|_| layout.find(key).is_none()).unwrap_or((key, "eq"));
            let column = layout.column(name)?;
            let own = match (operator, value) {
                ("is", "null" | "not_null") => null_spans(value == "null"),
                ("is", _) => {
                    return Err(Error::invalid(format!("`{key}` must be `null` or `not_null`")));
                }
                _ => {
                    let how = OPERATORS.iter().find(|it| it.0 == operator).ok_or_else(|| {
                        Error::invalid(format!("`{operator:.50}` is no comparison"))
                            .with_help("they are eq, ne, lt, lte, gt, gte and is")
                    })?;
                    spans(layout, column, how.1, layout.parse(column, value)?).unwrap_or_default()
                }
            };
            match choices.iter_mut().find(|it| it.0 == column) {
                _ if operator != "eq" => filter.and(Restriction::new(layout, column, own)),
                Some((_, others)) => others.extend(own),
                None => choices.push((column, own)),
            }
        }
        choices
            .into_iter()
            .for_each(|(column, spans)| filter.and(Restriction::new(layout, column, spans)));
        Ok(filter)
    }

    /// One that admits all rows for which `condition` holds, and perhaps more.
    pub(crate) fn around(layout: &Layout, condition: &Condition) -> Self {
        let only = |column: usize, spans: Option<Vec<Span>>| {
            Self(Vec::from_iter(spans.map(|it| Restriction::new(layout, column, it))))
        };
        match condition {
            Condition::IsNull(column) => only(*column, Some(null_spans(true))),
            Condition::IsNotNull(column) => only(*column, Some(null_spans(false))),
            Condition::Compare(column, how, value) => {
                let cell = ByteRows::encode(std::slice::from_ref(value), 1).ok();
                only(*column, cell.and_then(|it| spans(layout, *column, *how, it.get(0).into())))
            }
            Condition::All(all) => {
                let mut filter = Self::default();
                all.iter().flat_map(|it| Self::around(layout, it).0).for_each(|it| filter.and(it));
                filter
            }
            Condition::Any(any) => {
                let any = any.iter().map(|it| Self::around(layout, it)).collect_vec();
                let in_all = |column: usize| {
                    let all = any.iter().map(|it| it.spans(column)).collect::<Option<Vec<_>>>()?;
                    Some(Restriction::new(layout, column, all.concat()))
                };
                Self(
                    any.iter()
                        .take(1)
                        .flat_map(|it| &it.0)
                        .filter_map(|it| in_all(it.column))
                        .collect(),
                )
            }
        }
    }

    fn and(&mut self, restriction: Restriction) {
        match self.0.binary_search_by_key(&restriction.place, |it| it.place) {
            Ok(at) => self.0[at].narrow(&restriction),
            Err(at) => self.0.insert(at, restriction),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn spans(&self, column: usize) -> Option<&[Span]> {
        self.0.iter().find(|it| it.column == column).map(|it| &it.spans[..])
    }

    pub(crate) fn admits(&self, layout: &Layout, row: &[u8]) -> bool {
        let mut cells = layout.order().cells(row).enumerate();
        self.0
            .iter()
            .all(|own| cells.find(|it| it.0 == own.place).is_some_and(|it| own.admits(it.1)))
    }
}
