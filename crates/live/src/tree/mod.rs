//! A sorted multiset of rows, as a persistent B+ tree. A change makes a new tree, which shares all that it leaves alone.

mod leaf;

use std::ops::{ControlFlow, Range};
use std::sync::Arc;

use freshet_core::{Error, Result};
use freshet_state::ByteRows;

pub use self::leaf::Entry;
use self::leaf::{LEAF_BYTES, Leaf, size};
use crate::Delta;
use crate::order::{Cut, Order};

const FANOUT: usize = 32;
/// What a node takes besides its contents: its counts of references, its parent's pointer, and the allocator's rounding.
const NODE_BYTES: usize = 160;

#[derive(Clone, Default)]
pub struct Tree {
    root: Option<Node>,
    pub rows: u64,
}

#[derive(Clone)]
enum Node {
    Leaf(Leaf),
    Branch(Arc<Level>),
}

/// Nodes of one height, in order.
#[derive(Default)]
struct Level {
    nodes: Vec<Node>,
    /// For each node but the first, the cut before which its rows begin. The first's means nothing.
    cuts: ByteRows,
    bytes: usize,
}

/// The first of `range` that `is_past`.
#[inline]
fn search(mut range: Range<usize>, is_past: impl Fn(usize) -> bool) -> usize {
    while !range.is_empty() {
        let middle = range.start + range.len() / 2;
        range = if is_past(middle) { range.start..middle } else { middle + 1..range.end };
    }
    range.start
}

impl Tree {
    pub fn bytes(&self) -> usize {
        self.root.as_ref().map_or(0, Node::bytes)
    }

    /// `delta` must be netted in this order.
    pub fn with(&self, delta: &Delta, order: Order) -> Result<Self> {
        if delta.is_empty() {
            return Ok(self.clone());
        }
        let (mut level, root) =
            (Level::default(), self.root.clone().unwrap_or_else(|| Node::Leaf(Leaf::new(&[]))));
        root.rewrite(&[], &Vec::from_iter(delta.iter()), order, &mut level)?;
        while level.nodes.len() > 1 {
            std::mem::take(&mut level).gather(&[], &mut level);
        }
        let mut root = level.nodes.pop();
        while let Some(Node::Branch(branch)) = &root
            && let [only] = &branch.nodes[..]
        {
            root = Some(only.clone());
        }
        Ok(Self { root, rows: self.rows.saturating_add_signed(delta.iter().map(|it| it.1).sum()) })
    }

    /// Visits the rows past a cut, in order, until `visit` breaks.
    pub fn walk<'a, B>(
        &'a self,
        from: Cut,
        order: Order,
        mut visit: impl FnMut(Entry<'a>) -> ControlFlow<B>,
    ) -> Option<B> {
        self.root.as_ref()?.walk(Some(from), order, &mut visit).break_value()
    }

    /// The first row that begins with these cells.
    pub fn find(&self, cells: &[u8], order: Order) -> Option<Entry<'_>> {
        self.walk((cells, false), order, ControlFlow::Break).filter(|it| it.0.starts_with(cells))
    }
}

impl Node {
    fn bytes(&self) -> usize {
        NODE_BYTES
            + match self {
                Self::Leaf(leaf) => leaf.bytes(),
                Self::Branch(branch) => branch.bytes + branch.cuts.bytes(),
            }
    }

    fn walk<'a, B>(
        &'a self,
        mut from: Option<Cut>,
        order: Order,
        visit: &mut impl FnMut(Entry<'a>) -> ControlFlow<B>,
    ) -> ControlFlow<B> {
        match self {
            Self::Leaf(leaf) => {
                let first = from.map_or(0, |from| {
                    search(0..leaf.count(), |it| order.is_past(leaf.get(it).0, from))
                });
                (first..leaf.count()).try_for_each(|it| visit(leaf.get(it)))
            }
            Self::Branch(branch) => {
                let first = from.map_or(0, |from| branch.child_at(from, order));
                branch.nodes[first..].iter().try_for_each(|it| it.walk(from.take(), order, visit))
            }
        }
    }

    /// Adds what becomes of it to `out`: no node, one, or several.
    fn rewrite(
        &self,
        cut: &[u8],
        mut changes: &[(&[u8], i64)],
        order: Order,
        out: &mut Level,
    ) -> Result<()> {
        let branch = match self {
            Self::Leaf(leaf) => {
                return merged(leaf, changes, order).map(|it| out.pack(cut, &it, order));
            }
            Self::Branch(branch) => branch,
        };
        let (mut level, mut done, count) = (Level::default(), 0, branch.nodes.len());
        level.nodes.reserve_exact(count);
        let keep = |level: &mut Level, range: Range<usize>| {
            range.for_each(|it| level.push(branch.cuts.get(it), branch.nodes[it].clone()))
        };
        while let Some((row, _)) = changes.first() {
            let (child, own) = (branch.child_at((row, false), order), changes);
            let is_own = |it: &(&[u8], i64)| {
                child + 1 == count || !order.is_past(it.0, (branch.cuts.get(child + 1), false))
            };
            let (own, rest) = own.split_at(own.partition_point(is_own));
            keep(&mut level, done..child);
            branch.nodes[child].rewrite(branch.cuts.get(child), own, order, &mut level)?;
            (changes, done) = (rest, child + 1);
        }
        keep(&mut level, done..count);
        level.gather(cut, out);
        Ok(())
    }

    /// The two as one, if either is small and there is room.
    fn joined(&self, cut: &[u8], next: &Self) -> Option<Self> {
        let is_worth = |a: usize, b: usize, most: usize| a.min(b) < most / 4 && a + b <= most;
        match (self, next) {
            (Self::Leaf(a), Self::Leaf(b)) if is_worth(a.bytes(), b.bytes(), LEAF_BYTES) => {
                Some(Self::Leaf(Leaf::new(&Vec::from_iter(a.entries().chain(b.entries())))))
            }
            (Self::Branch(a), Self::Branch(b))
                if is_worth(a.nodes.len(), b.nodes.len(), FANOUT) =>
            {
                let (mut both, cuts) =
                    (Level::default(), a.cuts.iter().chain([cut]).chain(b.cuts.iter().skip(1)));
                cuts.zip(a.nodes.iter().chain(&b.nodes))
                    .for_each(|(cut, node)| both.push(cut, node.clone()));
                Some(Self::Branch(both.into()))
            }
            _ => None,
        }
    }
}

fn merged<'a>(leaf: &'a Leaf, changes: &[(&'a [u8], i64)], order: Order) -> Result<Vec<Entry<'a>>> {
    let (mut entries, mut done) = (Vec::with_capacity(leaf.count() + changes.len()), 0);
    for &(row, weight) in changes {
        let at = search(done..leaf.count(), |it| order.compare(leaf.get(it).0, row).is_ge());
        entries.extend((done..at).map(|it| leaf.get(it)));
        let old = (at < leaf.count()).then(|| leaf.get(at)).filter(|it| it.0 == row);
        let count = old.map_or(0, |it| it.1).checked_add_signed(weight);
        let count =
            count.ok_or_else(|| Error::internal("a row goes from a view that doesn't have it"))?;
        entries.extend((count > 0).then_some((row, count)));
        done = at + usize::from(old.is_some());
    }
    entries.extend((done..leaf.count()).map(|it| leaf.get(it)));
    Ok(entries)
}

impl Level {
    #[inline]
    fn child_at(&self, at: Cut, order: Order) -> usize {
        search(1..self.nodes.len(), |it| order.compare_cuts((self.cuts.get(it), false), at).is_gt())
            - 1
    }

    fn push(&mut self, cut: &[u8], node: Node) {
        if let Some(last) = self.nodes.last_mut()
            && let Some(both) = last.joined(cut, &node)
        {
            self.bytes = self.bytes + both.bytes() - last.bytes();
            *last = both;
            return;
        }
        self.bytes += node.bytes();
        self.nodes.push(node);
        self.cuts.push(&[cut]);
    }

    /// Adds leaves of about equal size.
    fn pack<'a>(&mut self, mut cut: &'a [u8], mut entries: &[Entry<'a>], order: Order) {
        let total = entries.iter().map(size).sum::<usize>();
        let share = total.div_ceil(total.div_ceil(LEAF_BYTES).max(1));
        while !entries.is_empty() {
            let mut sum = 0;
            let length = entries.iter().position(|it| {
                sum += size(it);
                sum >= share
            });
            let own;
            (own, entries) = entries.split_at(length.map_or(entries.len(), |it| it + 1));
            self.push(cut, Node::Leaf(Leaf::new(own)));
            cut = entries.first().map_or(cut, |next| order.separator(own[own.len() - 1].0, next.0));
        }
    }

    /// Adds its nodes to the level above, under branches of about equal size.
    fn gather(self, cut: &[u8], above: &mut Self) {
        let count = self.nodes.len();
        if count == 0 {
            return;
        } else if count <= FANOUT {
            return above.push(cut, Node::Branch(self.into()));
        }
        let (share, mut nodes) = (count.div_ceil(count.div_ceil(FANOUT)), self.nodes.into_iter());
        for first in (0..count).step_by(share) {
            let mut branch = Self::default();
            (first..)
                .zip(nodes.by_ref().take(share))
                .for_each(|(nth, node)| branch.push(self.cuts.get(nth), node));
            above.push(
                if first == 0 { cut } else { self.cuts.get(first) },
                Node::Branch(branch.into()),
            );
        }
    }
}
