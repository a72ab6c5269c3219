//! Nodes by their names, and the variables below one.

use std::collections::{HashSet, VecDeque};

use freshet_core::{Error, Result};
use opcua::types::{
    BrowseDescription, BrowseDirection, BrowseResult, BrowseResultMask, NodeClass, NodeId,
    ReferenceDescription, ReferenceTypeId, StatusCode,
};

use crate::session::{Session, explain};

/// In one request. Small servers take no more.
pub const NODES_AT_ONCE: usize = 100;
/// Below one node that is browsed.
const MAX_NODES: usize = 200_000;
/// Of those together. They grow with the square of a hierarchy's depth.
const MAX_PATH_BYTES: usize = 128 << 20;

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
        let (mut walk, mut at_once) = (Walk::new(root), NODES_AT_ONCE);
        while !walk.queue.is_empty() {
            let count = walk.queue.len().min(at_once);
            let (nodes, paths): (Vec<_>, Vec<_>) = walk.queue.drain(..count).unzip();
            // A server may take fewer nodes at once, or keep its place in fewer. Each of those is then asked for alone.
            let mut pages = self.browse(&nodes).await.unwrap_or_default();
            if pages.len() != count {
                (pages, at_once) = (Vec::new(), count.div_ceil(2));
            }
            let mut pages = pages.into_iter();
            for (node, above) in nodes.into_iter().zip(paths) {
                if let Some(page) = pages.next()
                    && !self.follow(page, &above, &mut walk).await?.is_bad()
                {
                    continue;
                }
                let alone = self.browse(std::slice::from_ref(&node)).await?.pop();
                let Some(page) = alone else { continue };
                let status = self.follow(page, &above, &mut walk).await?;
                if status.is_bad() {
                    return Err(explain(status).context(node));
                }
            }
        }
        Ok(walk.variables)
    }

    /// The first page of what is below each.
    async fn browse(&self, nodes: &[NodeId]) -> Result<Vec<BrowseResult>> {
        let request = Vec::from_iter(nodes.iter().map(|it| BrowseDescription {
            node_id: it.clone(),
            browse_direction: BrowseDirection::Forward,
            reference_type_id: ReferenceTypeId::HierarchicalReferences.into(),
            include_subtypes: true,
            node_class_mask: NodeClass::Object as u32 | NodeClass::Variable as u32,
            result_mask: BrowseResultMask::All as u32,
        }));
        self.ask(self.client.browse(&request, 1000, None)).await
    }

    /// Takes in a page and those after it. Gives the last one's status.
    async fn follow(
        &self,
        mut page: BrowseResult,
        above: &str,
        walk: &mut Walk,
    ) -> Result<StatusCode> {
        loop {
            let BrowseResult { status_code, continuation_point, references } = page;
            if status_code.is_bad() {
                return Ok(status_code);
            }
            references.into_iter().flatten().try_for_each(|it| walk.add(it, above))?;
            if continuation_point.is_null_or_empty() {
                return Ok(status_code);
            }
            let next = self.ask(self.client.browse_next(false, &[continuation_point])).await?.pop();
            let Some(next) = next else { return Ok(status_code) };
            page = next;
        }
    }
}

/// What browsing has come upon, breadth first.
struct Walk {
    /// With the root.
    seen: HashSet<NodeId>,
    /// Those yet to be browsed, each with what the paths below it begin with.
    queue: VecDeque<(NodeId, String)>,
    variables: Vec<(NodeId, String)>,
    path_bytes: usize,
}

impl Walk {
    fn new(root: NodeId) -> Self {
        Self {
            seen: HashSet::from([root.clone()]),
            queue: VecDeque::from([(root, String::new())]),
            variables: Vec::new(),
            path_bytes: 0,
        }
    }

    fn add(&mut self, below: ReferenceDescription, above: &str) -> Result<()> {
        let node = below.node_id.node_id;
        let is_wanted = below.node_id.server_index == 0
            && node.namespace != 0
            && below.reference_type_id != ReferenceTypeId::HasProperty;
        if !is_wanted || !self.seen.insert(node.clone()) {
            return Ok(());
        }
        let path = format!("{above}{}", below.browse_name.name);
        self.path_bytes += path.len();
        if self.seen.len() - 1 > MAX_NODES {
            return Err(too_much(&format!("there are more than {MAX_NODES} nodes below it")));
        } else if self.path_bytes > MAX_PATH_BYTES {
            return Err(too_much("the paths of the nodes below it take more than 128MiB"));
        }
        self.queue.push_back((node.clone(), format!("{path}/")));
        self.variables.extend((below.node_class == NodeClass::Variable).then_some((node, path)));
        Ok(())
    }
}

fn too_much(what: &str) -> Error {
    Error::failed(format!("option `browse`: {what}"))
        .with_help("begin further down, or list the variables in `nodes`")
}
