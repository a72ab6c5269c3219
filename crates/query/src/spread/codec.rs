//! Encodes Freshet's own nodes of a plan. A function travels by its name, so one is refused that a worker would take for another.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use datafusion::common::{DataFusionError, internal_datafusion_err, not_impl_err};
use datafusion::execution::TaskContext;
use datafusion::logical_expr::{AggregateUDF, ScalarUDF, WindowUDF};
use datafusion::physical_plan::ExecutionPlan;
use datafusion_proto::bytes::{
    physical_plan_from_bytes_with_extension_codec, physical_plan_to_bytes_with_extension_codec,
};
use datafusion_proto::physical_plan::PhysicalExtensionCodec;
use freshet_core::Error;
use freshet_functions::Function;
use freshet_lake::Lake;
use freshet_sql::Planner;
use parking_lot::Mutex;

use super::Fallible;
use super::scan::LakeScan;
use crate::joins::Once;

/// Names the planner's own functions that a plan calls, and users' by `#` and their digests, with spaces between.
pub(super) const FUNCTIONS: &str = "freshet-functions";

#[derive(Clone)]
pub(super) struct Codec {
    planner: Planner,
    /// Only a worker decodes.
    lake: Option<Lake>,
    functions: Arc<Mutex<BTreeSet<String>>>,
    users: Arc<Mutex<BTreeMap<Arc<str>, Function>>>,
}

impl std::fmt::Debug for Codec {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Codec")
    }
}

fn json(error: serde_json::Error) -> DataFusionError {
    DataFusionError::External(error.into())
}

fn same<T: PartialEq>(name: &str, own: &T, known: Option<&Arc<T>>) -> Fallible<()> {
    if known.is_some_and(|it| **it == *own) {
        Ok(())
    } else {
        not_impl_err!("workers know no such `{name}`")
    }
}

impl Codec {
    pub fn new(planner: &Planner, lake: Option<Lake>) -> Self {
        Self { planner: planner.clone(), lake, functions: Arc::default(), users: Arc::default() }
    }

    /// For the plans that it has encoded.
    pub async fn headers(&self) -> freshet_core::Result<http::HeaderMap> {
        let users = self.users.lock().clone();
        futures::future::try_join_all(users.values().map(Function::publish)).await?;
        let digests = users.keys().map(|it| format!("#{it}"));
        let names = itertools::join(self.functions.lock().iter().cloned().chain(digests), " ")
            .try_into()
            .map_err(Error::internal)?;
        Ok(http::HeaderMap::from_iter([(http::HeaderName::from_static(FUNCTIONS), names)]))
    }
}

/// A scan is a line of JSON, and then DataFusion's encoding of it. A [`Once`] is nothing.
impl PhysicalExtensionCodec for Codec {
    fn try_encode(&self, node: Arc<dyn ExecutionPlan>, out: &mut Vec<u8>) -> Fallible<()> {
        match node.downcast_ref::<LakeScan>() {
            Some(scan) => {
                serde_json::to_writer(&mut *out, &scan.rest()?).map_err(json)?;
                out.push(b'\n');
                out.extend(physical_plan_to_bytes_with_extension_codec(scan.inner.clone(), self)?);
                Ok(())
            }
            None if node.is::<Once>() => Ok(()),
            None => not_impl_err!("workers can't run {}", node.name()),
        }
    }

    fn try_decode(
        &self,
        bytes: &[u8],
        inputs: &[Arc<dyn ExecutionPlan>],
        context: &TaskContext,
    ) -> Fallible<Arc<dyn ExecutionPlan>> {
        match (inputs, bytes.iter().position(|it| *it == b'\n').zip(self.lake.as_ref())) {
            ([input], _) => Ok(Once::of(input)),
            (_, Some((end, lake))) => {
                let inner = physical_plan_from_bytes_with_extension_codec(
                    &bytes[end + 1..],
                    context,
                    self,
                )?;
                Ok(Arc::new(LakeScan::restore(
                    &inner,
                    serde_json::from_slice(&bytes[..end]).map_err(json)?,
                    lake,
                )?))
            }
            _ => Err(internal_datafusion_err!("a plan has a node that isn't Freshet's")),
        }
    }

    fn try_encode_udf(&self, own: &ScalarUDF, _: &mut Vec<u8>) -> Fallible<()> {
        if let Some(function) = freshet_sql::code_of(own) {
            self.users.lock().insert(function.digest.clone(), function.clone());
            return Ok(());
        }
        let inner = Planner::inner_function(own.name())
            .inspect(|_| _ = self.functions.lock().insert(own.name().into()));
        same(
            own.name(),
            own,
            inner.as_ref().or(self.planner.state().scalar_functions().get(own.name())),
        )
    }

    fn try_encode_udaf(&self, own: &AggregateUDF, _: &mut Vec<u8>) -> Fallible<()> {
        same(own.name(), own, self.planner.state().aggregate_functions().get(own.name()))
    }

    fn try_encode_udwf(&self, own: &WindowUDF, _: &mut Vec<u8>) -> Fallible<()> {
        same(own.name(), own, self.planner.state().window_functions().get(own.name()))
    }
}
