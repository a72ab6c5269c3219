//! A copy's indexes. Each is by whatever a function of the application's gives.

use std::any::Any;
use std::borrow::Borrow;
use std::collections::{BTreeMap, btree_map};
use std::hash::Hash;
use std::marker::PhantomData;
use std::ops::RangeBounds;
use std::sync::Arc;

use hashbrown::{HashMap, hash_map};

use crate::{Rows, View};

/// Finds rows by a key's hash. It is good only for the view of the builder that gave it.
pub struct Index<K>(pub(crate) usize, pub(crate) PhantomData<fn() -> K>);

/// Finds rows by a key's order. It is good only for the view of the builder that gave it.
pub struct Sorted<K>(pub(crate) usize, pub(crate) PhantomData<fn() -> K>);

pub(crate) trait Entries<T>: Any + Send + Sync {
    fn insert(&mut self, row: &Arc<T>);

    fn remove(&mut self, row: &Arc<T>);

    fn emptied(&self) -> Box<dyn Entries<T>>;
}

/// The rows of one key.
pub(crate) enum Bucket<T> {
    One(Arc<T>),
    /// By address.
    Many(Box<HashMap<usize, Arc<T>>>),
}

fn address<T>(row: &Arc<T>) -> usize {
    Arc::as_ptr(row).cast::<()>().addr()
}

impl<T> Bucket<T> {
    fn insert(&mut self, row: &Arc<T>) {
        match self {
            Self::One(old) => {
                *self = Self::Many(Box::new(
                    [&*old, row].into_iter().map(|it| (address(it), it.clone())).collect(),
                ))
            }
            Self::Many(all) => _ = all.insert(address(row), row.clone()),
        }
    }

    /// True if no row is left.
    fn remove(&mut self, row: &Arc<T>) -> bool {
        match self {
            Self::One(only) => Arc::ptr_eq(only, row),
            Self::Many(all) => all.remove(&address(row)).is_some() && all.is_empty(),
        }
    }

    #[inline]
    fn iter(&self) -> impl Iterator<Item = &Arc<T>> {
        let (one, many) = match self {
            Self::One(only) => (Some(only), None),
            Self::Many(all) => (None, Some(all.values())),
        };
        one.into_iter().chain(many.into_iter().flatten())
    }
}

pub(crate) struct Keyed<T, K, M> {
    pub key: Arc<dyn Fn(&T) -> K + Send + Sync>,
    pub map: M,
}

pub(crate) type Hashed<T, K> = Keyed<T, K, HashMap<K, Bucket<T>>>;
pub(crate) type Ordered<T, K> = Keyed<T, K, BTreeMap<K, Bucket<T>>>;

macro_rules! entries {
    ($index:ident, $module:ident, $($bound:tt)+) => {
        impl<T: Send + Sync + 'static, K: $($bound)+ + Send + Sync + 'static> Entries<T> for $index<T, K> {
            fn insert(&mut self, row: &Arc<T>) {
                self.map.entry((self.key)(row)).and_modify(|it| it.insert(row)).or_insert_with(|| Bucket::One(row.clone()));
            }

            fn remove(&mut self, row: &Arc<T>) {
                if let $module::Entry::Occupied(mut entry) = self.map.entry((self.key)(row))
                    && entry.get_mut().remove(row)
                {
                    entry.remove();
                }
            }

            fn emptied(&self) -> Box<dyn Entries<T>> {
                Box::new(Self { key: self.key.clone(), map: Default::default() })
            }
        }
    };
}

entries!(Hashed, hash_map, Hash + Eq);
entries!(Ordered, btree_map, Ord);

impl<T: 'static> Rows<T> {
    #[inline]
    fn index<I: 'static>(&self, nth: usize) -> &I {
        let index = self.indexes.get(nth).and_then(|it| (&**it as &dyn Any).downcast_ref());
        index.expect("the index is of another view")
    }

    /// The rows that have a key, in no order.
    #[inline]
    pub fn find<'a, K, Q>(
        &'a self,
        index: &Index<K>,
        key: &Q,
    ) -> impl Iterator<Item = &'a Arc<T>> + use<'a, T, K, Q>
    where
        K: Hash + Eq + Borrow<Q> + 'static,
        Q: Hash + Eq + ?Sized,
    {
        self.index::<Hashed<T, K>>(index.0).map.get(key).into_iter().flat_map(Bucket::iter)
    }

    /// The rows whose keys lie in a range, in the order of those.
    pub fn range<K: Ord + 'static>(
        &self,
        index: &Sorted<K>,
        range: impl RangeBounds<K>,
    ) -> impl Iterator<Item = &Arc<T>> {
        self.index::<Ordered<T, K>>(index.0).map.range(range).flat_map(|it| it.1.iter())
    }
}

impl<T: 'static> View<T> {
    /// A row that has a key, if any does.
    #[inline]
    pub fn get<K, Q>(&self, index: &Index<K>, key: &Q) -> Option<Arc<T>>
    where
        K: Hash + Eq + Borrow<Q> + 'static,
        Q: Hash + Eq + ?Sized,
    {
        self.read().find(index, key).next().cloned()
    }
}
