//! Exact search: every row's vector is compared.

use std::sync::Arc;

use arrow::array::{Array, AsArray, Float64Array};
use arrow::datatypes::{DataType, Float32Type};
use datafusion::logical_expr::{ColumnarValue, Expr, Volatility, create_udf};
use freshet_core::Error;
use freshet_sql::error::external;
use schemars::JsonSchema;
use serde::Deserialize;

/// Sums that don't wait for each other, which the compiler keeps in vector registers.
const LANES: usize = 16;

#[derive(Clone, Copy, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Similarity {
    #[default]
    Cosine,
    Dot,
    Euclidean,
}

#[inline]
fn sum(a: &[f32], b: &[f32], term: impl Fn(f32, f32) -> f32) -> f64 {
    let ((a, a_rest), (b, b_rest), mut sums) =
        (a.as_chunks::<LANES>(), b.as_chunks::<LANES>(), [0.0; LANES]);
    for (a, b) in a.iter().zip(b) {
        sums = std::array::from_fn(|lane| sums[lane] + term(a[lane], b[lane]));
    }
    sums.into_iter()
        .chain(a_rest.iter().zip(b_rest).map(|it| term(*it.0, *it.1)))
        .sum::<f32>()
        .into()
}

/// Of a list of `REAL`s, of this very type. It is NULL for a vector that is NULL, has a NULL, or gives no number.
pub fn nearness(
    column: Expr,
    data_type: DataType,
    sought: Vec<f32>,
    similarity: Similarity,
) -> Expr {
    let length = sum(&sought, &sought, |a, b| a * b).sqrt();
    let call = move |arguments: &[ColumnarValue]| {
        let vectors = ColumnarValue::values_to_arrays(arguments)?.remove(0);
        let vectors = vectors.as_list::<i32>();
        let (items, offsets) =
            (vectors.values().as_primitive::<Float32Type>(), vectors.value_offsets());
        let score = |row: usize| {
            let range = offsets[row] as usize..offsets[row + 1] as usize;
            if vectors.is_null(row)
                || range.is_empty()
                || (items.null_count() > 0 && range.clone().any(|it| items.is_null(it)))
            {
                return Ok(None);
            } else if range.len() != sought.len() {
                let message = format!(
                    "the vector that is sought has {} dimensions, but a row's has {}",
                    sought.len(),
                    range.len()
                );
                return Err(external(Error::invalid(message)));
            }
            let own = &items.values()[range];
            let score = match similarity {
                Similarity::Cosine => {
                    sum(own, &sought, |a, b| a * b) / (sum(own, own, |a, _| a * a).sqrt() * length)
                }
                Similarity::Dot => sum(own, &sought, |a, b| a * b),
                Similarity::Euclidean => 0.0 - sum(own, &sought, |a, b| (a - b) * (a - b)).sqrt(),
            };
            Ok(Some(score).filter(|it| it.is_finite()))
        };
        Ok(ColumnarValue::Array(Arc::new(
            (0..vectors.len()).map(score).collect::<Result<Float64Array, _>>()?,
        )))
    };
    create_udf(
        "vector_score",
        vec![data_type],
        DataType::Float64,
        Volatility::Immutable,
        Arc::new(call),
    )
    .call(vec![column])
}
