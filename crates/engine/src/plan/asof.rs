//! Lowers an `ASOF` join. Both sides are padded to one shape and put in one order, in which each left
//! row follows the right row that it wants:
//!
//! ```text
//! keys, time, the left columns, the right columns, is right
//! ```

use std::sync::Arc;

use arrow::compute::SortOptions;
use datafusion::common::{DFSchema, ScalarValue};
use datafusion::logical_expr::utils::conjunction;
use datafusion::logical_expr::{Expr, Operator, lit};
use datafusion::physical_expr::expressions::{Column, is_not_null};
use freshet_core::Result;
use freshet_eval::{Step, nullable};
use freshet_sql::asof::AsofNode;
use freshet_sql::error::planning;
use itertools::Itertools;

use super::lower::Lowering;
use super::over::{ASCENDING, Partitioned};
use super::stream::{Stream, is_time};
use super::trace;
use crate::operators::partition::{Asof, Mode};

impl Lowering<'_> {
    pub fn asof(&mut self, node: &AsofNode, schema: &DFSchema) -> Result<Stream> {
        let (mut left, mut right) = (self.lower(&node.left)?, self.lower(&node.right)?);
        let inputs = [node.left.schema(), node.right.schema()];
        let columns =
            |side: usize| inputs[side].columns().into_iter().map(Expr::Column).collect_vec();
        let nulls = |side: usize| {
            let nulls = inputs[side]
                .fields()
                .iter()
                .map(|it| ScalarValue::try_from(it.data_type()).map(lit));
            nulls.collect::<Result<Vec<_>, _>>().map_err(planning)
        };
        let (mut left_keys, mut right_keys): (Vec<_>, Vec<_>) = node.on.iter().cloned().unzip();
        left_keys.push(node.left_time.clone());
        right_keys.push(node.right_time.clone());
        if let Some(can_match) = conjunction(right_keys.iter().cloned().map(Expr::is_not_null)) {
            self.keep(&mut right, &can_match, inputs[1], None)?;
        }
        let (time, left_time) = (node.on.len(), trace::column_of(&node.left_time, inputs[0]));
        self.project(
            &mut left,
            &[left_keys, columns(0), nulls(1)?, vec![lit(false)]].concat(),
            inputs[0],
            None,
        )?;
        self.project(
            &mut right,
            &[right_keys, nulls(0)?, columns(1), vec![lit(true)]].concat(),
            inputs[1],
            None,
        )?;
        let (width, first_right) = (left.width(), time + 1 + inputs[0].fields().len());

        let looks_back = matches!(node.op, Operator::Gt | Operator::GtEq);
        let frontier = left.frontiers[time]
            .as_ref()
            .zip(right.frontiers[time].as_ref())
            .map(|(a, b)| a.join(b));
        let mut stream = left;
        stream.tails.extend(right.tails);
        stream.lineage.0.extend(right.lineage.0);
        stream.only_appends &= right.only_appends;
        let in_order = frontier.filter(|it| {
            it.is_timed
                && looks_back
                && stream.only_appends
                && is_time(stream.schema.field(time).data_type())
        });
        let (mode, horizon) =
            in_order.clone().map(|it| self.in_order(&mut stream, time, it, 0)).unzip();
        let past =
            in_order.zip(horizon.as_ref()).map(|(frontier, horizon)| frontier.past(horizon.id));
        let takes_equal = matches!(node.op, Operator::GtEq | Operator::LtEq);
        let order = [
            (time, SortOptions { descending: !looks_back, nulls_first: true }),
            (width - 1, SortOptions { descending: takes_equal, nulls_first: true }),
        ];
        let on = node.on.iter().map(|(left, right)| {
            format!("{} = {} AND ", left.human_display(), right.human_display())
        });
        let (left_name, right_name) =
            (node.left_time.human_display(), node.right_time.human_display());
        let asof = Partitioned {
            kind: "asof join",
            label: format!("Join: ASOF on {}{left_name} {} {right_name}", on.format(""), node.op),
            meaning: &|_| format!("ASOF {}", node.op),
            keys: (0..time).collect(),
            order: order
                .into_iter()
                .chain((first_right..width - 1).map(|it| (it, ASCENDING)))
                .collect(),
            width,
            schema: nullable(
                stream.schema.fields().iter().chain(&stream.schema.fields()[first_right..]),
            ),
            function: Box::new(Asof { right: first_right..width }),
            mode: mode.unwrap_or(Mode::Updating),
            horizon,
        };
        self.partitioned(&mut stream, asof)?;

        let column = |index| Arc::new(Column::new("", index));
        let is_left =
            datafusion::physical_expr::expressions::not(column(width - 1)).map_err(planning)?;
        self.step(&mut stream, Step::filter(is_left), None);
        if !node.is_outer {
            let is_matched = is_not_null(column(stream.width() - 1)).map_err(planning)?;
            self.step(&mut stream, Step::filter(is_matched), None);
            stream.lineage.0[0].conditions.push("it has a match".to_owned());
        }
        let wanted = (time + 1..first_right).chain(width..stream.width() - 1).collect_vec();
        self.select(&mut stream, &wanted, schema.as_arrow());
        left_time.inspect(|it| stream.frontiers[*it] = past);
        stream.sources = None;
        Ok(stream)
    }
}
