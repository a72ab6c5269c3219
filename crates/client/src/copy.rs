//! The rows of a copy, and how changes are applied to them.

use std::sync::Arc;

use hashbrown::HashMap;
use hashbrown::hash_map::Entry;
use indexmap::IndexMap;

use crate::index::Entries;
use crate::{Column, Error, Result, Row};

pub(crate) type Convert<T> = dyn Fn(&Row) -> Result<T> + Send + Sync;

/// What has become of one row. In a view without a key, rows only come and go.
#[derive(Debug)]
pub enum Change<T> {
    Insert(Arc<T>),
    Update { old: Arc<T>, new: Arc<T> },
    Delete(Arc<T>),
}

/// A view's rows at one position.
pub struct Rows<T> {
    /// By identity.
    held: HashMap<Box<str>, Held<T>>,
    pub(crate) indexes: Vec<Box<dyn Entries<T>>>,
    len: usize,
    pub(crate) columns: Vec<Column>,
    pub(crate) key: Option<Vec<String>>,
    pub(crate) position: Option<String>,
}

struct Held<T> {
    row: Arc<T>,
    /// In a view without a key: the row's further copies.
    copies: Vec<Arc<T>>,
    /// Of its values, by which a new snapshot is compared with this one.
    digest: u128,
}

/// A change whose row, if it comes, has been converted.
pub(crate) struct Edit<T> {
    identity: Box<str>,
    new: Option<(Arc<T>, u128)>,
}

impl<T> Held<T> {
    fn iter(&self) -> impl Iterator<Item = &Arc<T>> {
        std::iter::once(&self.row).chain(&self.copies)
    }
}

fn digest(row: &Row) -> u128 {
    let mut all = ring::digest::Context::new(&ring::digest::SHA256);
    row.values().flat_map(|it| [it.0, ":", it.1, ","]).for_each(|it| all.update(it.as_bytes()));
    all.finish().as_ref().first_chunk().map_or(0, |it| u128::from_le_bytes(*it))
}

impl<T: 'static> Rows<T> {
    pub(crate) fn new(indexes: Vec<Box<dyn Entries<T>>>) -> Self {
        Self {
            held: HashMap::new(),
            indexes,
            len: 0,
            columns: Vec::new(),
            key: None,
            position: None,
        }
    }

    /// With the same indexes.
    pub(crate) fn emptied(&self, columns: Vec<Column>, key: Option<Vec<String>>) -> Self {
        Self { columns, key, ..Self::new(self.indexes.iter().map(|it| it.emptied()).collect()) }
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// In no order.
    pub fn iter(&self) -> impl Iterator<Item = &Arc<T>> {
        self.held.values().flat_map(Held::iter)
    }

    pub fn columns(&self) -> &[Column] {
        &self.columns
    }

    /// The columns in which no two rows are equal, if there are such.
    pub fn key(&self) -> Option<&[String]> {
        self.key.as_deref()
    }

    /// `None` until the copy is ready.
    pub fn position(&self) -> Option<&str> {
        self.position.as_deref()
    }

    /// Converts the rows that come, but for those that `known` has as they are.
    pub(crate) fn edits<'a>(
        &self,
        rows: impl IntoIterator<Item = &'a str>,
        convert: &Convert<T>,
        known: Option<&Self>,
    ) -> Result<Vec<Edit<T>>> {
        let edit = |json| {
            let row = Row::new(json)?;
            let identity = row.identity(self.key())?;
            let new = |digest| {
                let old = known
                    .filter(|it| it.key.is_some())
                    .and_then(|it| it.held.get(&identity))
                    .filter(|it| it.digest == digest);
                old.map_or_else(|| convert(&row).map(Arc::new), |it| Ok(it.row.clone()))
                    .map(|it| (it, digest))
            };
            Ok(Edit { new: row.comes.then(|| new(digest(&row))).transpose()?, identity })
        };
        rows.into_iter().map(edit).collect()
    }

    /// Gives what has changed, if that `is_wanted`.
    pub(crate) fn apply(&mut self, edits: Vec<Edit<T>>, is_wanted: bool) -> Result<Vec<Change<T>>> {
        let (mut gone, mut changes) = (IndexMap::<Box<str>, Vec<Arc<T>>>::new(), Vec::new());
        for Edit { identity, new } in edits {
            let name = is_wanted.then(|| identity.clone());
            match (self.held.entry(identity), new) {
                (Entry::Vacant(_), None) => {
                    return Err(Error::new("a change deletes a row that the copy lacks"));
                }
                (Entry::Occupied(mut held), None) => {
                    let old = held.get_mut().copies.pop().unwrap_or_else(|| held.remove().row);
                    self.indexes.iter_mut().for_each(|it| it.remove(&old));
                    self.len -= 1;
                    name.into_iter().for_each(|it| gone.entry(it).or_default().push(old.clone()));
                }
                (entry, Some((new, digest))) => {
                    entry.and_modify(|it| it.copies.push(new.clone())).or_insert_with(|| Held {
                        row: new.clone(),
                        copies: Vec::new(),
                        digest,
                    });
                    self.indexes.iter_mut().for_each(|it| it.insert(&new));
                    self.len += 1;
                    changes.extend(name.map(|it| match gone.get_mut(&it).and_then(Vec::pop) {
                        Some(old) => Change::Update { old, new },
                        None => Change::Insert(new),
                    }));
                }
            }
        }
        Ok(gone.into_values().flatten().map(Change::Delete).chain(changes).collect())
    }

    /// What leads from `old` to these.
    pub(crate) fn since(&self, old: &Self) -> Vec<Change<T>> {
        let count = |rows: &Self, identity: &str| {
            rows.held.get(identity).map_or(0, |it| 1 + it.copies.len())
        };
        let beyond = |ours: &'_ Self, theirs: &'_ Self, change: fn(Arc<T>) -> Change<T>| {
            Vec::from_iter(
                ours.held
                    .iter()
                    .flat_map(|(identity, it)| it.iter().skip(count(theirs, identity)))
                    .cloned()
                    .map(change),
            )
        };
        let updated = self.held.iter().filter_map(|(identity, new)| {
            let old = old.held.get(identity).filter(|it| it.digest != new.digest)?;
            Some(Change::Update { old: old.row.clone(), new: new.row.clone() })
        });
        beyond(old, self, Change::Delete)
            .into_iter()
            .chain(updated)
            .chain(beyond(self, old, Change::Insert))
            .collect()
    }
}
