//! Lowers an aggregate that is kept current, or that closes by a window's edge from further down:
//!
//! ```text
//! keys and arguments → [expand] → [gate] → [combine] → exchange → aggregate
//! ```

use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch};
use arrow::datatypes::{DataType, SchemaRef};
use datafusion::common::{DFSchema, ScalarValue};
use datafusion::logical_expr::utils::{enumerate_grouping_sets, grouping_set_to_exprlist};
use datafusion::logical_expr::{Aggregate, Expr, GroupingSet};
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_expr::aggregate::LoweredAggregateBuilder;
use datafusion::physical_expr::expressions::{Column, lit};
use freshet_core::{ErrorKind, Result};
use freshet_eval::{Step, compile, nullable};
use freshet_sql::error::planning;
use itertools::Itertools;

use super::lower::Lowering;
use super::stateful::{Stateful, freed_by};
use super::stream::{Stream, check_stable, names};
use crate::operators::accumulator::Call;
use crate::operators::aggregate::{self, AggregatePlan, Linear, Method};
use crate::operators::{Combine, Expand};

type Values = Vec<Arc<dyn PhysicalExpr>>;

impl Lowering<'_> {
    pub fn aggregate(&mut self, aggregate: &Aggregate) -> Result<Stream> {
        if let Some(stream) = self.windowed_aggregate(aggregate)? {
            return Ok(stream);
        }
        let (mut stream, input) = (self.lower(&aggregate.input)?, aggregate.input.schema());
        for expr in
            aggregate.group_expr.iter().chain(&aggregate.aggr_expr).filter(|_| !stream.only_appends)
        {
            check_stable(expr, "on rows that change")?;
        }
        let meaning = stream.lineage.meaning(|branch| {
            let list = |exprs: &[Expr]| exprs.iter().map(|it| branch.text(it, input)).join(", ");
            format!("[{}] by [{}]", list(&aggregate.aggr_expr), list(&aggregate.group_expr))
        });
        let keys = grouping_set_to_exprlist(&aggregate.group_expr).map_err(planning)?;
        let sets = grouping_sets(&aggregate.group_expr)?;
        let key_count = keys.len() + usize::from(sets.is_some());
        let output = nullable(aggregate.schema.fields());

        // The order in which the operator has the keys: an edge that closes groups comes first.
        let (mut order, mut closing) = ((0..key_count).collect_vec(), None);
        let mut values =
            keys.iter().map(|it| compile(it, input, &self.props)).collect::<Result<Values>>()?;
        values.extend(sets.iter().map(|_| lit(0_u64)));
        let calls = aggregate.aggr_expr.iter().map(|call| self.call(call, input, &mut values));
        let calls = calls.collect::<Result<Vec<_>>>()?;
        let fields = values[key_count..]
            .iter()
            .map(|it| it.return_field(input.as_arrow()).map_err(planning));
        let mut arguments = nullable(
            output.fields()[..key_count].iter().chain(&fields.collect::<Result<Vec<_>>>()?),
        );
        let frontiers = keys.iter().map(|it| stream.frontier_of(it, input)).collect_vec();
        self.step(&mut stream, Step::project(values, &arguments), None);
        (stream.schema, stream.frontiers) = (arguments.clone(), frontiers);
        let permanent = match sets {
            Some(sets) => self.expand(&mut stream, &keys, &sets)?,
            None => {
                closing = self.close_by_edge(&mut stream, &mut order);
                (Vec::new(), usize::from(keys.is_empty()))
            }
        };
        let is_reordered = !order.is_sorted();
        let with_rest = |width| order.iter().copied().chain(key_count..width).collect_vec();
        if is_reordered {
            let columns = with_rest(arguments.fields().len());
            arguments = Arc::new(arguments.project(&columns)?);
            let columns = columns.iter().map(|it| Arc::new(Column::new("", *it)) as _).collect();
            self.step(&mut stream, Step::project(columns, &arguments), None);
        }

        let (horizon, frontiers) = closing.unzip();
        let schema = Arc::new(output.project(&with_rest(output.fields().len()))?);
        let only_appends = horizon.is_some() || (stream.only_appends && calls.is_empty());
        let plan = checked(AggregatePlan {
            key_types: arguments.fields()[..key_count]
                .iter()
                .map(|it| it.data_type().clone())
                .collect(),
            calls: calls
                .into_iter()
                .map(|it| with_method(it, &arguments, stream.only_appends))
                .collect(),
            no_rows: RecordBatch::new_empty(arguments),
            schema: schema.clone(),
            only_appends,
            permanent: if permanent.0.is_empty() && key_count > 0 {
                (no_keys(&schema, key_count), 0)
            } else {
                permanent
            },
            horizon: horizon.as_ref().map(|it| it.id),
        })?;
        if plan.is_combined() {
            let plan = plan.clone();
            self.operator(&mut stream, None, move |_| Ok(Combine::new(plan.tally()?, None)));
        }
        let key = (0..key_count).collect_vec();
        self.exchange(&mut stream, &key);
        let results = output.fields()[key_count..]
            .iter()
            .map(|it| it.name().replace("Int64(1)", "*"))
            .join(", ");
        let stateful = Stateful {
            kind: "aggregate",
            label: if results.is_empty() {
                "Distinct".to_owned()
            } else {
                format!("Aggregate [{results}]")
            },
            meaning: meaning.replace('\n', &format!("{}\n", mode(&stream, &horizon)))
                + mode(&stream, &horizon),
            keyed_by: names(&schema, &key),
            freed: freed_by(horizon.as_ref())
                .or_else(|| (key.is_empty() && plan.is_combined()).then(|| "one row".to_owned())),
            horizon,
            schema,
            only_appends,
            keys: vec![key],
        };
        self.stateful(&mut stream, stateful, move |site| {
            aggregate::Aggregate::new(plan.clone(), site)
        })?;
        (stream.is_placed, stream.settled_by) = (true, Some((0..stream.width()).collect()));
        if is_reordered {
            let places = with_rest(output.fields().len());
            let back =
                (0..places.len()).filter_map(|column| places.iter().position(|it| *it == column));
            self.select(&mut stream, &back.collect_vec(), &output);
        }
        stream
            .frontiers
            .iter_mut()
            .zip(frontiers.into_iter().flatten())
            .for_each(|(own, it)| *own = it);
        Ok(stream)
    }

    /// Lowers one aggregate call, and appends what it reads to `values`.
    pub fn call(&self, call: &Expr, input: &DFSchema, values: &mut Values) -> Result<Call> {
        let lowered = LoweredAggregateBuilder::new(call, input, input.as_arrow(), &self.props)
            .build()
            .map_err(planning)?;
        let first = values.len();
        values.extend(lowered.aggregate.expressions());
        values.extend(lowered.aggregate.order_bys().iter().map(|it| it.expr.clone()));
        let arguments = first..values.len();
        let filter = lowered.filter.map(|filter| {
            values.push(filter);
            arguments.end
        });
        let partials = lowered.aggregate.state_fields().map_err(planning)?.len();
        Ok(Call { function: lowered.aggregate, arguments, filter, partials })
    }

    /// Repeats each row for each set, with NULL for the keys that it lacks and its number as the last
    /// key. Gives the keys of the empty sets, which have a group even without rows.
    fn expand(
        &mut self,
        stream: &mut Stream,
        keys: &[&Expr],
        sets: &[Vec<Expr>],
    ) -> Result<(Vec<ArrayRef>, usize)> {
        let schema = stream.schema.clone();
        let null = |column: usize| {
            ScalarValue::try_from(schema.field(column).data_type()).map_err(planning)
        };
        let (mut projections, mut earlier, mut empty) = (Vec::new(), Vec::new(), Vec::new());
        for set in sets {
            // As DataFusion numbers them, for `grouping()`: a bit for each key that is lacking, and
            // above those, how many equal sets came before.
            let lacking =
                keys.iter().fold(0_u64, |bits, key| bits << 1 | u64::from(!set.contains(key)));
            let repeats = earlier.iter().filter(|it| **it == lacking).count() as u64;
            earlier.push(lacking);
            let number = ScalarValue::from(lacking | repeats.unbounded_shl(keys.len() as u32));
            let number = number.cast_to(schema.field(keys.len()).data_type()).map_err(planning)?;
            let value = |column: usize| match keys.get(column) {
                Some(key) if !set.contains(key) => null(column).map(lit),
                None if column == keys.len() => Ok(lit(number.clone())),
                _ => Ok(Arc::new(Column::new("", column)) as _),
            };
            projections.push(Step::project(
                (0..stream.width()).map(value).collect::<Result<_>>()?,
                &schema,
            ));
            empty.extend(set.is_empty().then_some(number));
        }
        self.operator(
            stream,
            Some(format!("Repeat for {} grouping sets", sets.len())),
            move |_| Ok(Expand::new(projections.clone())),
        );
        let count = empty.len();
        if count == 0 {
            return Ok((Vec::new(), 0));
        }
        let nulls = (0..keys.len())
            .map(|it| arrow::array::new_null_array(schema.field(it).data_type(), count));
        Ok((nulls.chain([ScalarValue::iter_to_array(empty).map_err(planning)?]).collect(), count))
    }
}

fn no_keys(schema: &SchemaRef, keys: usize) -> Vec<ArrayRef> {
    RecordBatch::new_empty(schema.clone()).columns()[..keys].to_vec()
}

/// An operator's state is laid out by these too.
pub(super) fn mode(input: &Stream, horizon: &Option<super::Horizon>) -> &'static str {
    match horizon {
        Some(_) => ", in event time",
        None if input.only_appends => "",
        None => ", of rows that change",
    }
}

fn grouping_sets(group_by: &[Expr]) -> Result<Option<Vec<Vec<Expr>>>> {
    let sets = match group_by {
        [Expr::GroupingSet(GroupingSet::Rollup(keys))] => {
            (0..=keys.len()).map(|len| keys[..len].to_vec()).collect()
        }
        [Expr::GroupingSet(GroupingSet::Cube(keys))] if keys.len() > 12 => {
            return Err(freshet_core::Error::invalid("CUBE takes at most 12 keys"));
        }
        [Expr::GroupingSet(GroupingSet::Cube(keys))] => keys.iter().cloned().powerset().collect(),
        [Expr::GroupingSet(GroupingSet::GroupingSets(sets))] => sets.clone(),
        many if many.iter().any(|it| matches!(it, Expr::GroupingSet(_))) => {
            return grouping_sets(&enumerate_grouping_sets(many.to_vec()).map_err(planning)?);
        }
        _ => return Ok(None),
    };
    Ok(Some(sets))
}

fn with_method(mut call: Call, arguments: &SchemaRef, only_appends: bool) -> (Call, Method) {
    let types =
        arguments.fields()[call.arguments.clone()].iter().map(|it| it.data_type()).collect_vec();
    let method =
        match (Linear::new(&call.function, types.first().copied()), call.function.fun().name()) {
            (Some(linear), _) if call.function.is_distinct() => Method::Distinct(linear),
            _ if only_appends => Method::Fold,
            (Some(linear), _) => Method::Linear(linear),
            (_, name @ ("min" | "max" | "bool_and" | "bool_or"))
                if !matches!(types[0], DataType::Map(..)) =>
            {
                Method::Extreme { is_greatest: matches!(name, "max" | "bool_or") }
            }
            _ => Method::Recompute,
        };
    if let Method::Linear(linear) | Method::Distinct(linear) = &method {
        call.partials = linear.partials();
    }
    (call, method)
}

/// Keys or calls that can't be computed are refused now, not at the first row.
fn checked(plan: AggregatePlan) -> Result<Arc<AggregatePlan>> {
    plan.tally().map(|_| Arc::new(plan)).map_err(|it| it.with_kind(ErrorKind::Invalid))
}
