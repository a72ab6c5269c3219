//! Asks a web service to order a search's first rows.

use std::time::Duration;

use arrow::array::{AsArray, RecordBatch};
use arrow::compute::cast;
use arrow::datatypes::DataType;
use freshet_core::connector::{Service, ServiceRequest};
use freshet_core::{Error, Result};
use freshet_semantic::search::rescored;
use freshet_sql::parse::defined::Sought;
use itertools::Itertools;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::json;
use tokio_util::sync::CancellationToken;

use super::Bound;

#[derive(Clone, Copy, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub(super) enum Api {
    #[default]
    Cohere,
    Tei,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Answer {
    Within {
        #[serde(alias = "data")]
        results: Vec<Scored>,
    },
    Bare(Vec<Scored>),
}

#[derive(Deserialize)]
struct Scored {
    index: usize,
    #[serde(alias = "relevance_score")]
    score: f64,
}

impl Bound<'_> {
    /// The first so many get its order and its scores, and the rest follow without one.
    pub(super) fn rerank(
        &self,
        rows: &RecordBatch,
        candidates: usize,
        (sought, service): (&Sought, &dyn Service),
        cancel: &CancellationToken,
    ) -> Result<RecordBatch> {
        let (freshet, options) = (self.scope.freshet, &self.options);
        let (bounds, count) = (&freshet.config.settings().rerank, candidates.min(rows.num_rows()));
        if !bounds.enabled {
            return Err(Error::failed("it is turned off, by `rerank.enabled`"));
        } else if count == 0 {
            return Ok(rows.clone());
        }
        let length = options.rerank_text_chars.unwrap_or(2000).min(bounds.max_text_chars);
        let cut = |text: &str| text.chars().take(length).collect::<String>();
        let query = cut(self.text(sought).ok_or_else(|| Error::failed("its question is NULL"))?);
        let texts = cast(
            &rows.column(rows.schema().index_of(&self.column(sought)?.0)?).slice(0, count),
            &DataType::Utf8,
        )?;
        // Services refuse a text that is empty.
        let texts = texts
            .as_string::<i32>()
            .iter()
            .map(|it| cut(it.filter(|it| !it.trim().is_empty()).unwrap_or("-")))
            .collect_vec();
        let mut body = match options.rerank_api.unwrap_or_default() {
            Api::Cohere => json!({"query": query, "documents": texts}),
            Api::Tei => json!({"query": query, "texts": texts, "truncate": true}),
        };
        options.rerank_model.iter().for_each(|it| body["model"] = it.as_str().into());
        let request = ServiceRequest {
            method: "POST".into(),
            path: options
                .rerank_path
                .as_deref()
                .unwrap_or("rerank")
                .split('/')
                .filter(|it| !it.is_empty())
                .map(Into::into)
                .collect(),
            idempotency_key: None,
            json: body.to_string().into(),
            timeout: options
                .rerank_timeout
                .map_or(Duration::from_secs(2), |it| it.0)
                .min(bounds.max_timeout.0),
        };
        let reply = freshet
            .wait(cancel.run_until_cancelled(service.call(request)))
            .ok_or_else(freshet_query::cancelled)??;
        if !(200..300).contains(&reply.status) {
            tracing::warn!("a reranker answered {}: {}", reply.status, reply.shown);
            return Err(Error::failed(format!("the service answered {}", reply.status)));
        }
        let scores = serde_json::from_slice(&reply.body)
            .ok()
            .map(|(Answer::Within { results: it } | Answer::Bare(it))| it);
        let scores = scores.filter(|all| all.iter().map(|it| it.index).sorted().eq(0..count));
        let scores = scores
            .ok_or_else(|| Error::failed("the service's answer is not one score for each text"))?;
        let order =
            scores.iter().sorted_by(|a, b| b.score.total_cmp(&a.score).then(a.index.cmp(&b.index)));
        rescored(
            rows,
            order
                .map(|it| (it.index, Some(it.score)))
                .chain((count..rows.num_rows()).map(|it| (it, None))),
        )
    }
}
