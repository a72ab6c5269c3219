//! Aggregates over a `RANGE` frame that leaves the current row out. Such a frame can become empty, and
//! DataFusion then never takes back what it held before. Here each frame is aggregated afresh.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray};
use arrow::compute::filter;
use arrow::datatypes::{FieldRef, Schema};
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{Result, ScalarValue};
use datafusion::logical_expr::expr::NullTreatment;
use datafusion::logical_expr::expr_rewriter::NamePreserver;
use datafusion::logical_expr::function::{PartitionEvaluatorArgs, WindowUDFFieldArgs};
use datafusion::logical_expr::{
    AggregateUDF, Expr, LogicalPlan, PartitionEvaluator, Signature, Volatility, WindowFrameBound,
    WindowFrameUnits, WindowFunctionDefinition, WindowUDFImpl, lit,
};
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_expr::aggregate::{AggregateExprBuilder, AggregateFunctionExpr};
use datafusion::physical_expr::expressions::{Column, Literal};

/// For a node of an optimised plan.
pub(crate) fn where_needed(plan: LogicalPlan) -> Result<Transformed<LogicalPlan>> {
    let LogicalPlan::Window(_) = plan else { return Ok(Transformed::no(plan)) };
    let names = NamePreserver::new(&plan);
    plan.map_expressions(|expr| {
        let name = names.save(&expr);
        Ok(expr.transform_up(|it| Ok(replace(it)))?.update_data(|it| name.restore(it)))
    })
}

fn replace(mut expr: Expr) -> Transformed<Expr> {
    use WindowFrameBound::{Following, Preceding};
    if let Expr::WindowFunction(call) = &mut expr
        && let WindowFunctionDefinition::AggregateUDF(function) = &call.fun
        && let frame = &call.params.window_frame
        && frame.units == WindowFrameUnits::Range
        && !frame.start_bound.is_unbounded()
        && matches!((&frame.start_bound, &frame.end_bound), (_, Preceding(_)) | (Following(_), _))
    {
        let afresh = Afresh {
            function: function.clone(),
            is_distinct: std::mem::take(&mut call.params.distinct),
            ignores_nulls: call.params.null_treatment.take() == Some(NullTreatment::IgnoreNulls),
            signature: Signature::variadic_any(Volatility::Immutable),
        };
        let passes = call.params.filter.take().map_or(lit(true), |it| *it);
        call.params.args.push(passes);
        call.fun = WindowFunctionDefinition::WindowUDF(Arc::new(afresh.into()));
        return Transformed::yes(expr);
    }
    Transformed::no(expr)
}

/// Its arguments are the aggregate's, and then its `FILTER`.
#[derive(Debug, PartialEq, Eq, Hash)]
struct Afresh {
    function: Arc<AggregateUDF>,
    is_distinct: bool,
    ignores_nulls: bool,
    signature: Signature,
}

impl Afresh {
    fn aggregate(
        &self,
        arguments: &[Arc<dyn PhysicalExpr>],
        inputs: &[FieldRef],
    ) -> Result<AggregateFunctionExpr> {
        // Some aggregates read a constant argument as they are set up.
        let argument = |at: usize| match arguments[at].downcast_ref::<Literal>() {
            Some(_) => arguments[at].clone(),
            None => Arc::new(Column::new(inputs[at].name(), at)) as Arc<dyn PhysicalExpr>,
        };
        let arguments = (0..inputs.len() - 1).map(argument).collect();
        AggregateExprBuilder::new(self.function.clone(), arguments)
            .schema(Arc::new(Schema::new(inputs.to_vec())))
            .alias(self.function.name())
            .with_distinct(self.is_distinct)
            .with_ignore_nulls(self.ignores_nulls)
            .build()
    }
}

impl WindowUDFImpl for Afresh {
    fn name(&self) -> &str {
        self.function.name()
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn field(&self, args: WindowUDFFieldArgs) -> Result<FieldRef> {
        let inputs = args.input_fields();
        let field = self.function.return_field(&inputs[..inputs.len() - 1])?;
        Ok(Arc::new(field.as_ref().clone().with_name(args.name())))
    }

    fn partition_evaluator(
        &self,
        args: PartitionEvaluatorArgs,
    ) -> Result<Box<dyn PartitionEvaluator>> {
        Ok(Box::new(Frames(self.aggregate(args.input_exprs(), args.input_fields())?)))
    }
}

#[derive(Debug)]
struct Frames(AggregateFunctionExpr);

impl PartitionEvaluator for Frames {
    fn uses_window_frame(&self) -> bool {
        true
    }

    fn evaluate(&mut self, values: &[ArrayRef], frame: &Range<usize>) -> Result<ScalarValue> {
        let within = |it: &ArrayRef| it.slice(frame.start, frame.len());
        let count = self.0.expressions().len();
        let passes = within(&values[count]);
        let values = values[..count].iter().map(|it| filter(&within(it), passes.as_boolean()));
        let mut all = self.0.create_accumulator()?;
        all.update_batch(&values.collect::<Result<Vec<_>, _>>()?)?;
        all.evaluate()
    }
}
