//! Integer arithmetic that fails where DataFusion's would wrap around, and the `NOT NULL` check.

use std::sync::Arc;

use arrow::array::{ArrayRef, Datum};
use arrow::compute::kernels::numeric;
use arrow::datatypes::DataType;
use arrow::error::ArrowError;
use datafusion::common::{Result, exec_err};
use datafusion::logical_expr::{ColumnarValue, Expr, Operator, ScalarFunctionArgs, ScalarUDF, lit};
use datafusion::physical_expr_common::datum::apply;

use super::{Function, column, constant};

/// The checked form of `operator`, for two integers of one type.
pub(crate) fn arithmetic(operator: Operator) -> Option<Arc<ScalarUDF>> {
    type Kernel = fn(&dyn Datum, &dyn Datum) -> Result<ArrayRef, ArrowError>;
    fn call(args: ScalarFunctionArgs, kernel: Kernel) -> Result<ColumnarValue> {
        apply(&args.args[0], &args.args[1], kernel)
    }

    let define =
        |name, call| Function::define(name, Function::as_given, Function::like_first, call);
    match operator {
        Operator::Plus => Some(define("checked_add", |args| call(args, numeric::add))),
        Operator::Minus => Some(define("checked_subtract", |args| call(args, numeric::sub))),
        Operator::Multiply => Some(define("checked_multiply", |args| call(args, numeric::mul))),
        _ => None,
    }
}

pub(crate) fn negate(value: Expr) -> Expr {
    let call = |args| Ok(numeric::neg(&column(&args, 0)?)?.into());
    Function::define("checked_negate", Function::as_given, Function::like_first, call)
        .call(vec![value])
}

/// `value`, which fails where it is NULL, naming the column `name`.
pub(crate) fn not_null(value: Expr, name: &str) -> Expr {
    let call = |args: ScalarFunctionArgs| {
        let values = column(&args, 0)?;
        match constant(&args, 1) {
            Some(name) if values.logical_null_count() > 0 => {
                exec_err!("column `{name}` is NOT NULL, but the value is NULL")
            }
            _ => Ok(values.into()),
        }
    };
    Function::define("not_null", Function::as_given, Function::like_first, call)
        .call(vec![value, lit(name)])
}

/// The type in which integers are summed: no number of rows that a table can hold overflows it.
pub(crate) const WIDE_SUM: DataType = DataType::Decimal128(38, 0);
