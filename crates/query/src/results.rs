//! The results of queries that read only lake tables.
//!
//! A result is known by its plan, and by the snapshot of each table that the plan was bound to. So one
//! that is found is never stale, and one that is outdated is never asked for again.

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalTableSource, Volatility};
use freshet_core::Result;
use moka::policy::EvictionPolicy;

use crate::Answer;
use crate::lake::LakeTable;

/// One result takes at most this part of the cache.
const SHARE: usize = 8;
/// For each character of a plan's text.
const PLAN_BYTES: usize = 32;

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Key {
    /// With nothing behind its scans.
    plan: LogicalPlan,
    /// Its text, which tells apart what plans that are equal don't, such as zones; and what each scan reads.
    text: String,
}

pub struct Kept {
    pub columns: SchemaRef,
    pub rows: Vec<RecordBatch>,
    bytes: usize,
}

pub struct Results {
    kept: moka::sync::Cache<Key, Arc<Kept>>,
    max_bytes: usize,
}

impl Results {
    pub fn new(bytes: usize) -> Self {
        let kept = moka::sync::Cache::builder()
            .max_capacity(bytes as u64)
            .eviction_policy(EvictionPolicy::lru())
            .weigher(|key: &Key, it: &Arc<Kept>| {
                (PLAN_BYTES * key.text.len() + it.bytes).try_into().unwrap_or(u32::MAX)
            });
        Self { kept: kept.build(), max_bytes: bytes / SHARE }
    }

    /// `None` if the same plan may give other rows another time.
    pub fn key(&self, plan: &LogicalPlan) -> Option<Key> {
        let (mut read, mut is_fixed) = (String::new(), self.max_bytes > 0);
        let detach = |mut node: LogicalPlan| {
            is_fixed &= node
                .expressions()
                .iter()
                .all(|it| it.exists(|it| Ok(varies(it))).is_ok_and(|it| !it));
            if let LogicalPlan::TableScan(scan) = &mut node {
                let table = LakeTable::of(scan);
                is_fixed &= table.is_some();
                read.extend(table.map(|it| format!("\n{}", it.identity())));
                scan.source = Arc::new(LogicalTableSource::new(scan.source.schema()));
            }
            Ok(Transformed::yes(node))
        };
        let plan = plan.clone().transform_up_with_subqueries(detach).ok()?.data;
        (is_fixed && !read.is_empty())
            .then(|| Key { text: format!("{}{read}", plan.display_indent_schema()), plan })
    }

    pub fn get(&self, key: &Key) -> Option<Arc<Kept>> {
        self.kept.get(key)
    }

    /// Passes the rows on, and keeps them if they all come, and are few enough.
    pub fn keeping(
        &self,
        key: Key,
        mut answer: Answer,
    ) -> impl Iterator<Item = Result<RecordBatch>> {
        let mut kept = Some(Kept { columns: answer.schema(), rows: Vec::new(), bytes: 0 });
        std::iter::from_fn(move || {
            let next = answer.next();
            match (&next, kept.take()) {
                (Some(Ok(rows)), Some(mut own)) => {
                    own.bytes += rows.get_array_memory_size();
                    own.rows.push(rows.clone());
                    kept = Some(own).filter(|it| it.bytes <= self.max_bytes);
                }
                (None, Some(own)) => self.kept.insert(key.clone(), Arc::new(own)),
                _ => {}
            }
            next
        })
    }
}

fn varies(expr: &Expr) -> bool {
    match expr {
        Expr::ScalarFunction(it) => it.func.signature().volatility != Volatility::Immutable,
        Expr::AggregateFunction(it) => it.func.signature().volatility != Volatility::Immutable,
        _ => false,
    }
}
