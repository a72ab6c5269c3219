//! Integer arithmetic that fails where DataFusion's would wrap around, and the `NOT NULL` check.

use arrow::compute::kernels::numeric;
use arrow::datatypes::DataType;
use datafusion::common::{Result, exec_err};
use datafusion::logical_expr::{
    ColumnarValue, Expr, Operator, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature,
    Volatility, lit,
};
use datafusion::physical_expr_common::datum::apply;

use super::{Function, column, constant};

/// `left operator right`, for two integers of one type. A chain such as `a + b - c` becomes one call,
/// since DataFusion takes cubic time to plan calls nested in each other.
pub(crate) fn arithmetic(left: Expr, operator: Operator, right: Expr) -> Expr {
    let (mut operators, mut operands) = match &left {
        Expr::ScalarFunction(call)
            if let Some(chain) = call.func.inner().downcast_ref::<Chain>() =>
        {
            (chain.operators.clone(), call.args.clone())
        }
        _ => (Vec::new(), vec![left]),
    };
    operators.push(operator);
    operands.push(right);
    chain(operators).call(operands)
}

fn chain(operators: Vec<Operator>) -> ScalarUDF {
    let name = format!("checked[{}]", itertools::join(&operators, ""));
    Chain { name, operators, signature: Signature::variadic_any(Volatility::Immutable) }.into()
}

impl crate::Planner {
    /// One of the checks that plans call, and statements can't.
    pub fn inner_function(name: &str) -> Option<std::sync::Arc<ScalarUDF>> {
        let nothing = || lit(0);
        let mut others = [negate(nothing()), not_null(nothing(), "")].into_iter();
        let other = others.find_map(|it| {
            if let Expr::ScalarFunction(it) = it
                && it.name() == name
            {
                Some(it.func)
            } else {
                None
            }
        });
        let operator = |sign: char| {
            [Operator::Plus, Operator::Minus, Operator::Multiply]
                .into_iter()
                .find(|it| it.to_string() == sign.to_string())
        };
        other.or_else(|| {
            Some(
                chain(
                    name.strip_prefix("checked[")?
                        .strip_suffix(']')?
                        .chars()
                        .map(operator)
                        .collect::<Option<_>>()?,
                )
                .into(),
            )
        })
    }
}

pub(crate) fn can_overflow(operator: Operator) -> bool {
    matches!(operator, Operator::Plus | Operator::Minus | Operator::Multiply)
}

/// Applies its operators from left to right.
#[derive(Debug, PartialEq, Eq, Hash)]
struct Chain {
    name: String,
    operators: Vec<Operator>,
    signature: Signature,
}

impl ScalarUDFImpl for Chain {
    fn name(&self) -> &str {
        &self.name
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn return_type(&self, types: &[DataType]) -> Result<DataType> {
        Ok(types[0].clone())
    }

    fn invoke_with_args(&self, args: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let mut steps = self.operators.iter().zip(&args.args[1..]);
        steps.try_fold(args.args[0].clone(), |left, (operator, right)| match operator {
            Operator::Plus => apply(&left, right, numeric::add),
            Operator::Minus => apply(&left, right, numeric::sub),
            _ => apply(&left, right, numeric::mul),
        })
    }
}

pub(crate) fn negate(value: Expr) -> Expr {
    let call = |args| Ok(numeric::neg(&column(&args, 0)?)?.into());
    Function::define("checked_negate", Function::as_given, Function::like_first, call)
        .call(vec![value])
}

pub(crate) const NOT_NULL: &str = "not_null";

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
    Function::define(NOT_NULL, Function::as_given, Function::like_first, call)
        .call(vec![value, lit(name)])
}
