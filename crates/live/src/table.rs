//! A view's rows and its indexes, at one moment.
//!
//! An index has, for each row, the cells of its columns and then those that identify the row.

use std::ops::ControlFlow;
use std::sync::Arc;

use freshet_core::Result;
use freshet_core::batch::key_text;
use freshet_state::decode;
use itertools::Itertools;

use crate::order::{Kind, NULL, Order};
use crate::tree::{Entry, Tree};
use crate::{Delta, Layout};

/// An index is built from so many rows at a time.
const BUILD_ROWS: usize = 1 << 20;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct IndexDefinition {
    pub name: String,
    pub columns: Vec<String>,
    pub is_unique: bool,
}

#[derive(Clone)]
pub struct Table {
    pub layout: Arc<Layout>,
    pub rows: Tree,
    pub indexes: Vec<Index>,
}

#[derive(Clone)]
pub struct Index {
    pub shape: Arc<Shape>,
    pub tree: Tree,
    /// If it is unique: the values that several rows have.
    repeated: Tree,
}

pub struct Shape {
    pub definition: IndexDefinition,
    /// The column of each cell.
    pub columns: Vec<usize>,
    pub kinds: Vec<Kind>,
    /// Where a row has each cell.
    from_row: Vec<usize>,
    /// Where an entry has each cell that identifies its row.
    to_row: Vec<usize>,
}

impl Table {
    pub fn new(layout: Arc<Layout>) -> Self {
        Self { layout, rows: Tree::default(), indexes: Vec::new() }
    }

    pub fn bytes(&self) -> usize {
        self.rows.bytes()
            + self.indexes.iter().map(|it| it.tree.bytes() + it.repeated.bytes()).sum::<usize>()
    }

    /// `delta` must be netted.
    pub fn with(&self, delta: &Delta) -> Result<Self> {
        let indexes =
            self.indexes.iter().map(|it| it.with(delta.iter(), &self.layout)).try_collect()?;
        Ok(Self {
            layout: self.layout.clone(),
            rows: self.rows.with(delta, self.layout.order())?,
            indexes,
        })
    }

    pub fn build(&self, definition: &IndexDefinition) -> Result<Index> {
        let layout = &self.layout;
        let named: Vec<_> = definition.columns.iter().map(|it| layout.column(it)).try_collect()?;
        let columns = named.iter().chain(layout.identity()).copied().unique().collect_vec();
        let from_row = columns.iter().map(|it| layout.place(*it)).collect_vec();
        let shape = Shape {
            definition: definition.clone(),
            kinds: from_row.iter().map(|it| layout.kinds[*it]).collect(),
            to_row: layout
                .identity()
                .iter()
                .filter_map(|own| columns.iter().position(|it| it == own))
                .collect(),
            columns,
            from_row,
        };
        let (mut index, mut rows) = (
            Index { shape: shape.into(), tree: Tree::default(), repeated: Tree::default() },
            Vec::new(),
        );
        let failure = self.rows.walk((&[], false), layout.order(), |(row, count)| {
            rows.push((row, count as i64));
            match (rows.len() == BUILD_ROWS).then(|| index.with(rows.drain(..), layout)) {
                Some(Ok(next)) => index = next,
                Some(Err(error)) => return ControlFlow::Break(error),
                None => {}
            }
            ControlFlow::Continue(())
        });
        failure.map_or_else(|| index.with(rows.into_iter(), layout), Err)
    }

    /// The row that an index's entry stands for.
    pub fn row_of(&self, shape: &Shape, entry: &[u8]) -> Option<Entry<'_>> {
        let cells = Order(&shape.kinds).cells(entry).collect_vec();
        self.rows.find(
            &shape.to_row.iter().map(|it| cells[*it]).collect_vec().concat(),
            self.layout.order(),
        )
    }

    /// Says which unique index isn't, if any.
    pub fn violation(&self) -> Option<String> {
        self.indexes.iter().find_map(|it| it.violation(&self.layout))
    }
}

impl Index {
    pub fn with<'a>(
        &self,
        changes: impl Iterator<Item = (&'a [u8], i64)>,
        layout: &Layout,
    ) -> Result<Self> {
        let (order, mut entries, mut cells, mut own) =
            (Order(&self.shape.kinds), Delta::default(), Vec::new(), Vec::new());
        for (row, weight) in changes {
            cells.splice(.., layout.order().cells(row));
            own.splice(.., self.shape.from_row.iter().map(|it| cells[*it]));
            entries.push(&own, weight);
        }
        let entries = Delta::net(order, entries.iter());
        let (tree, mut repeats) = (self.tree.with(&entries, order)?, Delta::default());
        let IndexDefinition { columns, is_unique, .. } = &self.shape.definition;
        for value in entries
            .iter()
            .take_while(|_| *is_unique)
            .map(|it| order.prefix(it.0, columns.len()))
            .dedup()
        {
            let mut rows = 0;
            tree.walk((value, false), order, |(entry, count)| {
                let is_own = entry.starts_with(value);
                rows += if is_own { count } else { 0 };
                if is_own && rows < 2 { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
            });
            // As in SQL, no NULL equals another.
            let is_repeated = rows > 1 && order.cells(value).all(|it| it != NULL);
            repeats.push(
                &[value],
                i64::from(is_repeated) - i64::from(self.repeated.find(value, order).is_some()),
            );
        }
        Ok(Self { shape: self.shape.clone(), tree, repeated: self.repeated.with(&repeats, order)? })
    }

    pub fn violation(&self, layout: &Layout) -> Option<String> {
        let Shape { definition, columns, kinds, .. } = &*self.shape;
        let (value, named) =
            (self.repeated.find(&[], Order(kinds))?.0, &columns[..definition.columns.len()]);
        let shown = || {
            let schema = Arc::new(layout.schema.project(named)?);
            let types = Vec::from_iter(schema.fields().iter().map(|it| it.data_type().clone()));
            let row = freshet_core::batch::assemble(&schema, decode(&types, &mut [value])?, 1)?;
            Ok::<_, freshet_core::Error>(key_text(&row, &Vec::from_iter(0..named.len()), 0))
        };
        Some(format!(
            "the index {} is unique, but several rows have {:.300}",
            definition.name,
            shown().unwrap_or_default()
        ))
    }
}
