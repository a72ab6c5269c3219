//! Variables as a destination. A letter's key is its node, if a column gives that, and its value is converted to the
//! variable's own type.

use std::collections::{HashMap, HashSet};

use arrow::datatypes::Schema;
use async_trait::async_trait;
use freshet_core::sink::Changes;
use freshet_core::{Error, Result};
use freshet_messages::{
    Batch, Composer, Destination, Encoder, Letter, Limits, Link, Payload, Repeats, Verdict, refuse,
};
use opcua::types::{
    AttributeId, DataValue, NodeId, ReadValueId, StatusCode, Variant, VariantScalarTypeId,
    WriteValue,
};
use serde_json::value::RawValue;

use crate::options::{TableOptions, all};
use crate::session::{Server, Session, explain, may_pass};
use crate::values::variant;

/// Past so many, the nodes' types are asked for again.
const MAX_KNOWN: usize = 100_000;

pub struct Writes {
    server: Server,
    node: Option<String>,
    encoder: Encoder,
}

struct Writer {
    session: Session,
    node: Option<String>,
    types: HashMap<NodeId, VariantScalarTypeId>,
}

fn verdict(status: StatusCode) -> Verdict {
    if may_pass(status) {
        Verdict::Later(explain(status).to_string())
    } else {
        Verdict::Refused(explain(status).to_string())
    }
}

impl Writes {
    pub fn new(server: Server, options: TableOptions, columns: &Schema) -> Result<Self> {
        let (nodes, column) = (all(&options.nodes), options.node_column.as_deref());
        refuse([
            (
                options.browse.is_some() || nodes.len() > 1,
                "a table that is written has one node in `nodes`, or a `node_column`",
            ),
            (
                columns.fields().len() != 1 + usize::from(column.is_some()),
                "a table that is written has one column for the value, beside any `node_column`",
            ),
        ])?;
        Ok(Self {
            server,
            node: nodes.first().cloned(),
            encoder: Payload::default().addressed(columns, "node_column", column)?,
        })
    }
}

#[async_trait]
impl Destination for Writes {
    fn describe(&self) -> String {
        format!("OPC UA's {}", self.node.as_deref().unwrap_or("nodes"))
    }

    fn repeats(&self) -> Repeats {
        Repeats::Count
    }

    fn limits(&self) -> Limits {
        Limits { letters: 100, ..Limits::default() }
    }

    fn composer(&self, changes: &Changes) -> Result<Box<dyn Composer>> {
        <dyn Composer>::of(
            self.encoder.clone(),
            changes,
            "give each row a node of its own, with `node_column`; or ",
        )
    }

    async fn connect(&self, _: &str, _: &Changes) -> Result<Box<dyn Link>> {
        let mut writer = Writer {
            session: self.server.connect().await?,
            node: self.node.clone(),
            types: HashMap::new(),
        };
        if let Some(node) = &self.node {
            writer
                .type_of(&writer.session.node(node)?)
                .await?
                .map_err(|it| explain(it).context(node))?;
        }
        Ok(Box::new(writer))
    }
}

impl Writer {
    /// That of its present value, where its declared type is no built-in one.
    async fn type_of(&mut self, node: &NodeId) -> Result<Result<VariantScalarTypeId, StatusCode>> {
        if let Some(known) = self.types.get(node) {
            return Ok(Ok(*known));
        }
        let read = self
            .session
            .read(
                &[AttributeId::DataType, AttributeId::Value]
                    .map(|it| ReadValueId::new(node.clone(), it)),
            )
            .await?;
        let [declared, present] = &read[..] else {
            return Err(Error::failed("the reply doesn't tell of each attribute"));
        };
        let built_in = if let Some(Variant::NodeId(id)) = &declared.value {
            VariantScalarTypeId::try_from(&**id).ok()
        } else {
            None
        };
        let found = built_in
            .filter(|it| *it != VariantScalarTypeId::Variant)
            .or_else(|| present.value.as_ref()?.scalar_type_id());
        let found = found.ok_or(
            [declared.status, present.status]
                .into_iter()
                .flatten()
                .find(StatusCode::is_bad)
                .unwrap_or(StatusCode::BadDataTypeIdUnknown),
        );
        (self.types.len() >= MAX_KNOWN).then(|| self.types.clear());
        self.types.extend(found.ok().map(|it| (node.clone(), it)));
        Ok(found)
    }

    async fn request(
        &mut self,
        letter: &Letter<'_>,
        row: &[u8],
    ) -> Result<Result<WriteValue, Verdict>> {
        let text = self
            .node
            .clone()
            .unwrap_or_else(|| String::from_utf8_lossy(letter.key.unwrap_or_default()).into());
        let node_id = match self.session.node(&text) {
            Ok(node) => node,
            Err(error) => return Ok(Err(Verdict::Refused(error.to_string()))),
        };
        let only = serde_json::from_slice::<HashMap<String, &RawValue>>(row)
            .ok()
            .and_then(|it| it.into_values().next());
        Ok(self.type_of(&node_id).await?.map_err(verdict).and_then(|kind| {
            let value = only.and_then(|it| variant(it, kind)).ok_or_else(|| {
                Verdict::Refused(format!("{text} takes a {kind}, which the value is not"))
            })?;
            Ok(WriteValue {
                node_id,
                attribute_id: AttributeId::Value as u32,
                value: DataValue::value_only(value),
                ..WriteValue::default()
            })
        }))
    }
}

#[async_trait]
impl Link for Writer {
    async fn send(&mut self, batch: &Batch<'_>) -> Result<Vec<(usize, Verdict)>> {
        let (mut verdicts, mut left) = (Vec::new(), Vec::new());
        // A variable keeps its value when its row goes.
        for (place, letter, row) in
            batch.letters.iter().enumerate().filter_map(|it| Some((it.0, it.1, it.1.value?)))
        {
            match self.request(letter, row).await? {
                Ok(request) => left.push((place, request)),
                Err(Verdict::Later(why)) => return Err(Error::unavailable(why)),
                Err(refused) => verdicts.push((place, refused)),
            }
        }
        // A server may carry out a request's writes in any order, so each has a node only once.
        while !left.is_empty() {
            let mut nodes = HashSet::new();
            let count = left.iter().take_while(|it| nodes.insert(&it.1.node_id)).count();
            let (places, requests): (Vec<_>, Vec<_>) = left.drain(..count).unzip();
            let results = self.session.ask(self.session.client.write(&requests)).await?;
            if results.len() != places.len() {
                return Err(Error::failed("the reply doesn't tell of each write"));
            } else if let Some(status) = results.iter().find(|it| may_pass(**it)) {
                verdicts.extend(left.drain(..).map(|it| (it.0, verdict(*status))));
            }
            verdicts.extend(
                places
                    .into_iter()
                    .zip(results)
                    .filter(|it| it.1.is_bad())
                    .map(|it| (it.0, verdict(it.1))),
            );
        }
        Ok(verdicts)
    }
}
