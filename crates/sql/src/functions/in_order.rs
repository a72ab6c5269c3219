//! `array_agg` and `string_agg`, for a batch. To share a sort, DataFusion may feed them their rows
//! backwards, and then doesn't turn the result round. These can't be reversed, and sort for themselves.

use std::sync::Arc;

use arrow::datatypes::{DataType, FieldRef};
use datafusion::common::Result;
use datafusion::common::tree_node::Transformed;
use datafusion::logical_expr::function::{AccumulatorArgs, StateFieldsArgs};
use datafusion::logical_expr::utils::AggregateOrderSensitivity;
use datafusion::logical_expr::{
    Accumulator, AggregateUDF, AggregateUDFImpl, Expr, Signature, WindowFunctionDefinition,
};

/// `expr`, kept in order if it is a call of one of the two that has an order.
pub(crate) fn keep(mut expr: Expr) -> Result<Transformed<Expr>> {
    let function = match &mut expr {
        Expr::AggregateFunction(call) if !call.params.order_by.is_empty() => &mut call.func,
        Expr::WindowFunction(call) => match &mut call.fun {
            WindowFunctionDefinition::AggregateUDF(function) => function,
            WindowFunctionDefinition::WindowUDF(_) => return Ok(Transformed::no(expr)),
        },
        _ => return Ok(Transformed::no(expr)),
    };
    let is_affected = matches!(function.name(), "array_agg" | "string_agg");
    if is_affected {
        *function = Arc::new(InOrder(function.clone()).into());
    }
    Ok(Transformed::new_transformed(expr, is_affected))
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct InOrder(Arc<AggregateUDF>);

impl AggregateUDFImpl for InOrder {
    fn name(&self) -> &str {
        self.0.name()
    }

    fn signature(&self) -> &Signature {
        self.0.signature()
    }

    fn return_type(&self, types: &[DataType]) -> Result<DataType> {
        self.0.return_type(types)
    }

    fn state_fields(&self, args: StateFieldsArgs) -> Result<Vec<FieldRef>> {
        self.0.state_fields(args)
    }

    fn accumulator(&self, args: AccumulatorArgs) -> Result<Box<dyn Accumulator>> {
        self.0.accumulator(args)
    }

    fn order_sensitivity(&self) -> AggregateOrderSensitivity {
        AggregateOrderSensitivity::Beneficial
    }

    fn with_beneficial_ordering(
        self: Arc<Self>,
        _: bool,
    ) -> Result<Option<Arc<dyn AggregateUDFImpl>>> {
        Ok(Some(self))
    }

    fn supports_null_handling_clause(&self) -> bool {
        self.0.supports_null_handling_clause()
    }
}
