//! Retrievers: a query's best rows by keywords, by a vector or by both, and perhaps in a reranker's order.

mod rerank;

use std::sync::Arc;

use arrow::array::{Array, AsArray, RecordBatch};
use arrow::datatypes::{DataType, Float32Type, Schema, SchemaRef};
use datafusion::common::ScalarValue;
use datafusion::logical_expr::{
    Expr, ExprSchemable, LogicalPlan, LogicalPlanBuilder, cast, ident, lit,
};
use freshet_access::{Actor, Privilege};
use freshet_core::options::{self, Period};
use freshet_core::{Error, Result, did_you_mean};
use freshet_semantic::search::{self, Corpus, Similarity, Terms};
use freshet_sql::error::planning;
use freshet_sql::parse::ObjectKind;
use freshet_sql::parse::defined::{Defined, Invocation, Retriever, Sought, What};
use freshet_sql::{Parameter, Planner};
use schemars::JsonSchema;
use serde::Deserialize;

use self::rerank::Api;
use crate::batch::{Batch, blanks};
use crate::scope::Scope;
use crate::{Reply, inspect};

/// The key, in the metadata of an answer's columns, of how its reranking went, as JSON.
pub const RERANK: &str = "rerank";
const SCORE: &str = "score";
const DEFAULT_ROWS: usize = 10;
/// How far down each of its two rankings a hybrid search looks, at least.
const FUSED_ROWS: usize = 100;

#[derive(Deserialize, JsonSchema)]
pub struct RetrieverOptions {
    /// The most rows that it gives, up to `retrievers.max-rows`, which is the default.
    max_rows: Option<usize>,
    /// Of vectors: `cosine`, which is the default, `dot` or `euclidean`.
    similarity: Option<Similarity>,
    /// How the reranker is asked: as `cohere` is, which is the default, or as `tei`.
    rerank_api: Option<Api>,
    /// The model to ask for, under `cohere`.
    rerank_model: Option<String>,
    /// What follows the connection's URL. By default, `/rerank`.
    rerank_path: Option<String>,
    /// How long it waits, up to `rerank.max-timeout`. By default, `2s`.
    rerank_timeout: Option<Period>,
    /// How many rows it sends, up to `rerank.max-candidates`. By default 50, or as many as are asked for; under `tei`, 32.
    rerank_candidates: Option<usize>,
    /// How many characters it sends of each, up to `rerank.max-text-chars`. By default, 2,000.
    rerank_text_chars: Option<usize>,
}

/// One with its arguments.
struct Bound<'a> {
    scope: Scope<'a>,
    own: &'a Retriever,
    options: RetrieverOptions,
    rows: LogicalPlan,
}

fn find<'a>(scope: &'a Scope, call: &Invocation) -> Result<(&'a Defined, &'a Retriever)> {
    match scope.defined(ObjectKind::Retriever, &call.name, Some(Privilege::Execute))?.0 {
        defined @ Defined { what: What::Retriever(own), .. } => Ok((defined, own)),
        _ => Err(Error::internal("it is no retriever")),
    }
}

pub(crate) fn describe(scope: &Scope, call: &Invocation) -> Result<SchemaRef> {
    find(scope, call).and_then(|(defined, own)| columns(scope, defined, own))
}

pub(crate) fn columns(scope: &Scope, defined: &Defined, own: &Retriever) -> Result<SchemaRef> {
    let planner = &scope.freshet.planner;
    planner
        .columns(&Bound::new(scope, defined, own, &blanks(planner, defined)?)?.best(None, 1)?)
        .map(Arc::new)
}

pub(crate) fn check(scope: &Scope, defined: &Defined, own: &Retriever) -> Result<()> {
    let bound = Bound::new(scope, defined, own, &blanks(&scope.freshet.planner, defined)?)?;
    let (given, options) = (
        |start: &str| defined.with.options.keys().find(|it| it.starts_with(start)),
        &bound.options,
    );
    let counts = [
        ("max_rows", options.max_rows),
        ("rerank_candidates", options.rerank_candidates),
        ("rerank_text_chars", options.rerank_text_chars),
    ];
    let misfits = [
        (
            given("similarity").filter(|_| own.vector.is_none()).map(String::as_str),
            "it needs a VECTOR",
        ),
        (given("rerank").filter(|_| own.rerank.is_none()).map(String::as_str), "it needs a RERANK"),
        (
            given("rerank_model")
                .filter(|_| options.rerank_api == Some(Api::Tei))
                .map(String::as_str),
            "`tei` has one model",
        ),
        (counts.iter().find(|it| it.1 == Some(0)).map(|it| it.0), "it must be at least 1"),
        (
            options.rerank_timeout.filter(|it| it.0.as_millis() < 50).map(|_| "rerank_timeout"),
            "it must be at least 50ms",
        ),
    ];
    if let Some((Some(key), why)) = misfits.iter().find(|it| it.0.is_some()) {
        return Err(Error::invalid(format!("option `{key}`: {why}")));
    }
    type Fits = fn(&DataType) -> bool;
    let is_vector = |it: &DataType| matches!(it, DataType::List(it) | DataType::FixedSizeList(it, _) if it.data_type().is_numeric());
    let texts = own
        .keyword
        .iter()
        .chain(own.rerank.iter().map(|it| &it.0))
        .map(|it| (it, DataType::is_string as Fits, "texts"));
    for (sought, fits, what) in texts
        .chain(own.vector.iter().map(|it| (it, is_vector as Fits, "lists of numbers, like REAL[]")))
    {
        if !fits(&bound.column(sought)?.1)
            || !fits(&bound.scope.parameters[sought.parameter].data_type())
        {
            return Err(Error::invalid(format!(
                "this column and its parameter must both be {what}"
            ))
            .at(sought.column.span));
        }
    }
    if bound.is_scored() && bound.rows.schema().has_column_with_unqualified_name(SCORE) {
        return Err(Error::invalid(format!(
            "a retriever adds the column `{SCORE}`, so its query must name its own otherwise"
        )));
    }
    own.rerank.iter().try_for_each(|it| scope.service(&it.1).map(drop))?;
    bound.best(None, 1).map(drop)
}

impl<'a> Bound<'a> {
    fn new(
        scope: &Scope<'a>,
        defined: &Defined,
        own: &'a Retriever,
        values: &[Parameter],
    ) -> Result<Self> {
        let (scope, planner) = (scope.with_parameters(values)?, &scope.freshet.planner);
        let rows = planner.query(&own.query, &scope)?;
        let rows = planner.conform(rows.clone(), &planner.columns(&rows)?, &[])?;
        Ok(Self { scope, own, options: options::parse(&defined.with.options)?, rows })
    }

    fn is_scored(&self) -> bool {
        self.own.keyword.is_some() || self.own.vector.is_some() || self.own.rerank.is_some()
    }

    fn column(&self, Sought { column, .. }: &Sought) -> Result<(String, DataType)> {
        let fields = self.rows.schema().fields();
        let names = || fields.iter().map(|it| it.name());
        let at = Planner::position(&column.text, names()).ok_or_else(|| {
            Error::invalid(format!("its query has no column `{}`", column.text))
                .or_help(did_you_mean(&column.text, names()))
                .at(column.span)
        })?;
        Ok((fields[at].name().clone(), fields[at].data_type().clone()))
    }

    /// The first so many by a score, or else in the query's own order. Their vectors are left out.
    fn best(&self, score: Option<Expr>, count: usize) -> Result<LogicalPlan> {
        let vector = self.own.vector.as_ref().map(|it| self.column(it)).transpose()?.map(|it| it.0);
        let names = self
            .rows
            .schema()
            .fields()
            .iter()
            .map(|it| it.name())
            .filter(|it| Some(*it) != vector.as_ref());
        let order = score.as_ref().map(|_| ident(SCORE).sort(false, false));
        let score =
            self.is_scored().then(|| score.unwrap_or(lit(ScalarValue::Float64(None))).alias(SCORE));
        let rows =
            LogicalPlanBuilder::new(self.rows.clone()).project(names.map(ident).chain(score));
        let ordered = order.into_iter().fold(rows, |rows, by| rows?.sort([by]));
        ordered.and_then(|it| it.limit(0, Some(count))?.build()).map_err(planning)
    }

    fn text(&self, sought: &Sought) -> Option<&str> {
        self.scope.parameters[sought.parameter].try_as_str().flatten()
    }

    /// A score for each way of searching whose argument isn't NULL.
    fn scores(&self, batch: &Batch) -> Result<Vec<Expr>> {
        let mut scores = Vec::new();
        if let Some((sought, question)) =
            self.own.keyword.as_ref().and_then(|it| Some((it, self.text(it)?)))
        {
            let (terms, text) =
                (Terms::of(question)?, cast(ident(self.column(sought)?.0), DataType::Utf8));
            let counts = LogicalPlanBuilder::new(self.rows.clone())
                .project([terms.counts(text.clone())])
                .and_then(|it| it.build());
            let mut corpus = Corpus::new(&terms);
            batch.scan(&self.scope, counts.map_err(planning)?, |mut all| {
                all.try_for_each(|it| it.map(|it| corpus.add(&it)))
            })?;
            scores.push(corpus.score(text));
        }
        if let Some(sought) =
            self.own.vector.as_ref().filter(|it| !self.scope.parameters[it.parameter].is_null())
        {
            let ((name, own), reals) =
                (self.column(sought)?, DataType::new_list(DataType::Float32, true));
            let vector = self.scope.parameters[sought.parameter]
                .cast_to(&reals)
                .and_then(|it| it.to_array())
                .map_err(planning)?;
            let vector = vector.as_list::<i32>().value(0);
            let items = vector.as_primitive::<Float32Type>().values().to_vec();
            if items.is_empty() || vector.null_count() > 0 || !items.iter().all(|it| it.is_finite())
            {
                return Err(Error::invalid("the vector that is sought must be of finite numbers"));
            }
            let wanted = if own.equals_datatype(&reals) { own } else { reals };
            let column = ident(name).cast_to(&wanted, self.rows.schema()).map_err(planning)?;
            scores.push(search::nearness(
                column,
                wanted,
                items,
                self.options.similarity.unwrap_or_default(),
            ));
        }
        match scores.is_empty() && (self.own.keyword.is_some() || self.own.vector.is_some()) {
            true => Err(Error::invalid("there is nothing to search for: what is sought is NULL")),
            false => Ok(scores),
        }
    }

    fn search(&self, batch: &Batch, count: usize) -> Result<RecordBatch> {
        let scores = self.scores(batch)?;
        let depth = if scores.len() > 1 { count.max(FUSED_ROWS) } else { count };
        let ranking =
            |score| search::scored(&batch.gather(&self.scope, self.best(Some(score), depth)?)?);
        let rows = match scores.into_iter().map(ranking).collect::<Result<Vec<_>>>()?.as_slice() {
            [] => batch.gather(&self.scope, self.best(None, count)?)?,
            [only] => only.clone(),
            both => search::fused(both)?,
        };
        Ok(rows.slice(0, count.min(rows.num_rows())))
    }
}

impl Batch<'_> {
    pub(crate) fn retrieve(&self, call: &Invocation, reply: &mut dyn Reply) -> Result<()> {
        let (defined, own) = find(&self.scope, call)?;
        let ((values, limit), settings) =
            (self.arguments(defined, call)?, self.freshet.config.settings());
        let asked = match limit.cast_to(&DataType::UInt64) {
            Ok(ScalarValue::UInt64(count)) if limit.is_null() || limit.data_type().is_integer() => {
                count.map(|it| it as usize)
            }
            _ => return Err(Error::invalid("LIMIT takes a whole number")),
        };
        let within =
            |it: Error| it.without_span().context(format!("the retriever {}", defined.name.text));
        let mut bound = Bound::new(&self.scope, defined, own, &values).map_err(within)?;
        if let Some(service) = &self.freshet.service {
            bound.rows = if own.keyword.is_some() || own.vector.is_some() {
                service.resident.behind(bound.rows)?
            } else {
                bound.rows
            };
        }
        let ceiling =
            bound.options.max_rows.unwrap_or(usize::MAX).min(settings.retrievers.max_rows);
        let count = asked.unwrap_or(DEFAULT_ROWS).min(ceiling);
        if asked > Some(ceiling) {
            reply.notice(&format!("this retriever gives {ceiling} rows at most"));
        }
        // Text Embeddings Inference takes no more, unless it is told to.
        let usual = if bound.options.rerank_api == Some(Api::Tei) { 32 } else { count.max(50) };
        let candidates =
            bound.options.rerank_candidates.unwrap_or(usual).min(settings.rerank.max_candidates);
        let mut rows = bound
            .search(self, if own.rerank.is_some() { count.max(candidates) } else { count })
            .map_err(within)?;
        let mut about = std::collections::HashMap::new();
        if let Some((sought, connection)) = &own.rerank {
            // A stored one's author has chosen a stored service, and had the right to.
            let service =
                || match self.scope.defined(ObjectKind::Retriever, &call.name, None)?.1.is_stored {
                    true => self.scope.anew(&Actor::UNCHECKED, &[])?.service(connection),
                    false => self.scope.service(connection),
                };
            let reranked = service()
                .and_then(|it| bound.rerank(&rows, candidates, (sought, &*it), &self.call.cancel));
            let outcome = match reranked {
                Ok(reranked) => {
                    rows = reranked;
                    serde_json::json!({"applied": true})
                }
                Err(error) => {
                    reply.notice(&format!(
                        "the rows are in their first order, since reranking has failed: {error}"
                    ));
                    serde_json::json!({"applied": false, "reason": error.to_string()})
                }
            };
            about.insert(RERANK.into(), outcome.to_string());
        }
        let columns = Schema::new_with_metadata(rows.schema().fields().clone(), about);
        inspect::send(
            RecordBatch::try_new(
                columns.into(),
                rows.slice(0, count.min(rows.num_rows())).columns().into(),
            )?,
            reply,
        )
    }
}
