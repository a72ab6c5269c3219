//! Nodes by their names, and the variables below one.

use std::collections::{HashSet, VecDeque};

use freshet_core::{Error, Result};
use opcua::types::{
    BrowseDescription, BrowseDirection, BrowseResultMask, NodeClass, NodeId, ReferenceTypeId,
};

use crate::session::{Session, explain};

/// Of all that one table's browsing comes upon.
const MAX_NODES: usize = 200_000;

/// With its namespace's URI, if it is named by that.
pub fn parse(text: &str) -> Result<(Option<&str>, NodeId)> {
    let (uri, rest) = text.strip_prefix("nsu=").and_then(|it| it.split_once(';')).unzip();
    let node = rest.unwrap_or(text).parse().map_err(|_| {
        Error::invalid(format!("{text:?} is no node, like 'ns=2;s=Name' or 'ns=2;i=7'"))
    })?;
    Ok((uri, node))
}

impl Session {
    pub fn node(&self, text: &str) -> Result<NodeId> {
        let (uri, node) = parse(text)?;
        let Some(uri) = uri else { return Ok(node) };
        let index = self
            .namespaces
            .iter()
            .position(|it| it == uri)
            .ok_or_else(|| Error::failed(format!("the server has no namespace {uri}")))?;
        Ok(NodeId { namespace: index as u16, ..node })
    }

    /// Each with its path from `root`. Properties, and the server's own variables, are left out.
    pub async fn variables_below(&self, root: NodeId) -> Result<Vec<(NodeId, String)>> {
        let (mut seen, mut found, mut queue) =
            (HashSet::from([root.clone()]), Vec::new(), VecDeque::from([(root, String::new())]));
        while let Some((node_id, above)) = queue.pop_front() {
            let request = [BrowseDescription {
                node_id,
                browse_direction: BrowseDirection::Forward,
                reference_type_id: ReferenceTypeId::HierarchicalReferences.into(),
                include_subtypes: true,
                node_class_mask: NodeClass::Object as u32 | NodeClass::Variable as u32,
                result_mask: BrowseResultMask::All as u32,
            }];
            let mut page = self.ask(self.client.browse(&request, 1000, None)).await?.pop();
            while let Some(own) = page.take() {
                if own.status_code.is_bad() {
                    return Err(explain(own.status_code).context(&request[0].node_id));
                }
                for below in own.references.into_iter().flatten() {
                    let (node, path) =
                        (below.node_id.node_id, format!("{above}{}", below.browse_name.name));
                    let is_wanted = below.node_id.server_index == 0
                        && node.namespace != 0
                        && below.reference_type_id != ReferenceTypeId::HasProperty;
                    if is_wanted && seen.insert(node.clone()) {
                        queue.push_back((node.clone(), format!("{path}/")));
                        found.extend(
                            (below.node_class == NodeClass::Variable).then_some((node, path)),
                        );
                    }
                }
                if seen.len() > MAX_NODES {
                    return Err(Error::failed(format!(
                        "option `browse`: there are more than {MAX_NODES} nodes below it"
                    )));
                } else if !own.continuation_point.is_null_or_empty() {
                    page = self
                        .ask(self.client.browse_next(false, &[own.continuation_point]))
                        .await?
                        .pop();
                }
            }
        }
        Ok(found)
    }
}
