//! Lowers a join. It runs in event time if both sides only append, and its condition keeps a time of
//! one within a fixed distance of a time of the other: an interval join, or one of equal windows.

use std::sync::Arc;

use arrow::datatypes::{DataType, Field};
use datafusion::common::{DFSchema, JoinType, NullEquality};
use datafusion::logical_expr::utils::{conjunction, split_conjunction};
use datafusion::logical_expr::{BinaryExpr, Expr, ExprSchemable, Join, Operator};
use freshet_core::Result;
use freshet_core::time::Micros;
use freshet_eval::{Step, compile, nullable};
use freshet_sql::error::planning;
use itertools::Itertools;

use super::frontier::{Column, Frontier};
use super::lower::Lowering;
use super::spelling::shown;
use super::stateful::{Stateful, freed_by};
use super::stream::{Stream, check_stable, names};
use super::{Port, trace};
use crate::operators::join::{self, JoinPlan, Preserve, SidePlan};

/// A time of each side, and how much later than one side's the other's can be.
struct Interval {
    times: [usize; 2],
    reach: [Micros; 2],
}

fn preserved(kind: JoinType) -> [Option<Preserve>; 2] {
    use Preserve::{Marked, Matched, Unmatched};
    match kind {
        JoinType::Inner => [None, None],
        JoinType::Left | JoinType::LeftAnti => [Some(Unmatched), None],
        JoinType::Right | JoinType::RightAnti => [None, Some(Unmatched)],
        JoinType::Full => [Some(Unmatched); 2],
        JoinType::LeftSemi => [Some(Matched), None],
        JoinType::RightSemi => [None, Some(Matched)],
        JoinType::LeftMark => [Some(Marked), None],
        JoinType::RightMark => [None, Some(Marked)],
    }
}

impl Lowering<'_> {
    pub fn join(&mut self, join: &Join) -> Result<Stream> {
        if join.null_aware {
            return Err(
                super::lower::batch_only("this NOT IN").with_help("write it with NOT EXISTS")
            );
        }
        let inputs = [join.left.schema().as_ref(), join.right.schema()];
        let mut sides = [self.lower(&join.left)?, self.lower(&join.right)?];
        let both = inputs[0].join(inputs[1]).map_err(planning)?;
        join.filter.iter().try_for_each(|it| check_stable(it, "in a join's condition"))?;
        let preserve = preserved(join.join_type);
        let emits_pairs = matches!(
            join.join_type,
            JoinType::Inner | JoinType::Left | JoinType::Right | JoinType::Full
        );
        let widths = sides.each_ref().map(Stream::width);
        let null_equals_null = join.null_equality == NullEquality::NullEqualsNull;
        let interval = interval(join, &both, &sides);
        let horizon = interval.as_ref().and_then(|it| {
            let [left, right] = [0, 1].map(|side| sides[side].frontiers[it.times[side]].as_ref());
            let waits = (0..2)
                .filter(|side| preserve[*side].is_some())
                .map(|side| it.reach[side].max(0))
                .max();
            Some(self.horizon(Some(left?.join(right?)), waits))
        });
        let condition = join
            .on
            .iter()
            .map(|(left, right)| left.clone().eq(right.clone()))
            .chain(join.filter.clone());
        let on = conjunction(condition).map(|it| format!(" on {}", shown(&it))).unwrap_or_default();
        let mut meaning = Vec::new();
        let (mut plans, mut frontiers) = (Vec::new(), Vec::new());
        for (side, stream) in sides.iter_mut().enumerate() {
            let keys = key_exprs(join, side, inputs)?;
            let time = interval
                .as_ref()
                .map(|it| Expr::Column(inputs[side].columns().remove(it.times[side])));
            let schema = stream.schema.clone();
            let keys = self.extend(stream, &keys, time.as_slice(), inputs[side])?;
            let reach = interval.as_ref().map_or(0, |it| it.reach[side]);
            let mut own = vec![None; widths[side]];
            if let Some((horizon, interval)) = horizon.as_ref().zip(interval.as_ref()) {
                self.gate(stream, horizon.id, stream.width() - 1, true);
                let time = interval.times[side];
                let column = stream.frontiers[time]
                    .as_ref()
                    .map_or(Column::EventTime, |it| it.column.clone());
                let past = |it: &Frontier| {
                    it.past(horizon.id).map(column, move |it| it.saturating_sub(reach.max(0)))
                };
                // A side that may be padded with NULLs has no time to go by.
                if let Some(past) =
                    horizon.frontier.as_ref().filter(|_| preserve[1 - side].is_none()).map(past)
                {
                    own = stream.frontiers_past(time, &past)[..widths[side]].to_vec();
                }
            }
            stream.check_storable()?;
            self.exchange(stream, &keys);
            let numbered = super::lineage::Lineage::of_state("", widths[0] + widths[1]);
            let rest = join
                .filter
                .iter()
                .map(|it| format!(" and {}", numbered.0[0].text(it, &both)))
                .join("");
            let (kind, mode) = (join.join_type, super::aggregate::mode(stream, &horizon));
            meaning.push(stream.lineage.meaning(|it| {
                let (rows, keys) = (it.list(0..widths[side]), it.list(keys.clone()));
                let nulls = if null_equals_null { ", NULLs too" } else { "" };
                format!("{rows}, side {} of a {kind} join on {keys}{nulls}{rest}{mode}", side + 1)
            }));
            frontiers.extend(own.into_iter().filter(|_| emits_pairs || preserve[side].is_some()));
            plans.push(SidePlan {
                schema,
                keys,
                only_appends: stream.only_appends,
                preserve: preserve[side],
                reach,
            });
        }
        let plans: [SidePlan; 2] =
            plans.try_into().map_err(|_| freshet_core::Error::internal("a join has two sides"))?;
        let takes_back =
            preserve.iter().flatten().any(|it| *it != Preserve::Matched) && horizon.is_none();
        let only_appends = sides.iter().all(|it| it.only_appends) && !takes_back;
        let place = Arc::new(Field::new("(pair)", DataType::UInt32, true));
        let condition =
            join.filter.as_ref().map(|it| compile(it, &both, &self.props).map(Step::filter));
        let schema = nullable(join.schema.fields());
        let is_mixed = sides[0].only_appends != sides[1].only_appends;
        let stateful = Stateful {
            kind: "join",
            label: format!("Join: {}{on}", join.join_type),
            meaning: meaning.join("\n"),
            keyed_by: names(&sides[0].schema, &plans[0].keys),
            freed: freed_by(horizon.as_ref()).or(is_mixed.then(|| "grows for ever".to_owned())),
            keys: unique_keys(join, &sides, &plans, emits_pairs),
            horizon: horizon.clone(),
            schema: schema.clone(),
            only_appends,
        };
        let plan = Arc::new(JoinPlan {
            sides: plans,
            null_equals_null,
            condition: condition.transpose()?,
            pairs: nullable(both.fields().iter().chain([&place])),
            emits_pairs,
            schema,
            only_appends,
            horizon: horizon.map(|it| it.id),
        });
        let [mut stream, right] = sides;
        stream.only_appends &= right.only_appends;
        let node =
            self.stateful(&mut stream, stateful, move |site| join::Join::new(plan.clone(), site))?;
        if is_mixed && let Some(name) = self.nodes[node].state.as_ref().map(|it| it.name.clone()) {
            self.warn_of_growth(&name, "with each row of the side that only appends; bound that side by the clock, as in `ts > now() - INTERVAL '1 day'`");
        }
        self.connect(right.tails, Port { node, is_right: true });
        stream.frontiers.iter_mut().zip(frontiers).for_each(|(own, it)| *own = it);
        stream.sources = None;
        // A row may flip and flip back within a tick. Nothing should be computed on it meanwhile.
        if !only_appends && preserve.iter().any(Option::is_some) {
            let all = (0..stream.width()).collect();
            self.consolidate(&mut stream, all, None);
        }
        Ok(stream)
    }
}

/// One side's keys, in the types of the left's.
fn key_exprs(join: &Join, side: usize, inputs: [&DFSchema; 2]) -> Result<Vec<Expr>> {
    let key = |(left, right): &(Expr, Expr)| match side {
        0 => Ok(left.clone()),
        _ => right.clone().cast_to(&left.get_type(inputs[0])?, inputs[1]),
    };
    join.on.iter().map(key).collect::<Result<_, _>>().map_err(planning)
}

fn interval(join: &Join, both: &DFSchema, sides: &[Stream; 2]) -> Option<Interval> {
    let equalities =
        join.on.iter().filter(|_| join.null_equality == NullEquality::NullEqualsNothing);
    let equalities = equalities.map(|(left, right)| (left, Operator::Eq, right));
    let comparisons = join.filter.iter().flat_map(split_conjunction).filter_map(|it| match it {
        Expr::BinaryExpr(BinaryExpr { left, op, right }) => {
            Some((left.as_ref(), *op, right.as_ref()))
        }
        _ => None,
    });
    // For a pair of times: bounds on the right one less the left, and on the left less the right.
    let mut bounds: Vec<([usize; 2], [Option<Micros>; 2])> = Vec::new();
    for (a, op, b) in equalities.chain(comparisons) {
        let Some((a, b)) = trace::shifted_column(a, both).zip(trace::shifted_column(b, both))
        else {
            continue;
        };
        let (left, op, right) = if a.0 < b.0 { (a, Some(op), b) } else { (b, op.swap(), a) };
        let Some(right_column) =
            right.0.checked_sub(sides[0].width()).filter(|_| left.0 < sides[0].width())
        else {
            continue;
        };
        let ahead = left.1.saturating_sub(right.1);
        let own = match op {
            Some(Operator::Eq) => [Some(ahead), Some(-ahead)],
            Some(Operator::Gt | Operator::GtEq) => [Some(ahead), None],
            Some(Operator::Lt | Operator::LtEq) => [None, Some(-ahead)],
            _ => continue,
        };
        match bounds.iter_mut().find(|it| it.0 == [left.0, right_column]) {
            Some((_, all)) => {
                *all = [0, 1].map(|side| all[side].into_iter().chain(own[side]).min())
            }
            None => bounds.push(([left.0, right_column], own)),
        }
    }
    let usable = bounds.into_iter().filter_map(|(times, reach)| {
        let [left, right] = [0, 1].map(|side| sides[side].frontiers[times[side]].as_ref());
        let (left, right) = (left?, right?);
        let can_close = (left.is_edge() && right.is_edge()) || (left.is_timed && right.is_timed);
        let interval = Interval { times, reach: [reach[0]?, reach[1]?] };
        can_close.then_some((!matches!(left.column, Column::End(_)), interval))
    });
    usable.min_by_key(|it| it.0).map(|it| it.1).filter(|_| sides.iter().all(|it| it.only_appends))
}

fn unique_keys(
    join: &Join,
    sides: &[Stream; 2],
    plans: &[SidePlan; 2],
    emits_pairs: bool,
) -> Vec<Vec<usize>> {
    const MOST: usize = 8;
    let widths = plans.each_ref().map(|it| it.schema.fields().len());
    let keys = |side: usize| {
        let shift = if side == 1 && emits_pairs { widths[0] } else { 0 };
        let own =
            sides[side].keys.iter().filter(move |key| key.iter().all(|it| *it < widths[side]));
        own.map(move |key| key.iter().map(|it| it + shift).collect_vec())
    };
    if !emits_pairs {
        return keys(usize::from(plans[1].preserve.is_some())).collect();
    }
    // The NULLs of one side's padding could be taken for the other's key.
    if join.join_type == JoinType::Full {
        return Vec::new();
    }
    let matches_once = |side: usize| {
        sides[side].keys.iter().any(|key| key.iter().all(|it| plans[side].keys.contains(it)))
    };
    let alone = (0..2)
        .filter(|side| matches_once(1 - side) && plans[1 - side].preserve.is_none())
        .flat_map(keys);
    let together = keys(0)
        .cartesian_product(keys(1).collect_vec())
        .map(|(left, right)| [left, right].concat());
    let mut all = alone.chain(together).collect_vec();
    // In an inner join, a key may be taken from either side.
    for (left, right) in
        plans[0].keys.iter().zip(&plans[1].keys).filter(|_| join.join_type == JoinType::Inner)
    {
        if *left < widths[0] && *right < widths[1] {
            let (left, right) = (*left, right + widths[0]);
            let swap = |it: &usize| {
                if *it == left {
                    right
                } else if *it == right {
                    left
                } else {
                    *it
                }
            };
            all.extend(all.iter().map(|key| key.iter().map(swap).collect_vec()).collect_vec());
            all = all.into_iter().unique().take(MOST).collect();
        }
    }
    all.truncate(MOST);
    all
}
