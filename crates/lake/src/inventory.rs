//! The data files of a table's current snapshot, each with the delete files that apply to it.

use std::collections::HashMap;
use std::sync::Arc;

use freshet_core::{Error, Result};
use futures::{StreamExt, TryStreamExt, stream};
use iceberg::spec::{
    DataContentType, DataFile, Literal, Manifest, ManifestEntry, ManifestMetadata,
    PrimitiveLiteral, Struct,
};
use itertools::Itertools;

use crate::deletes::DeleteFile;
use crate::io::CONCURRENCY;
use crate::shape::Layout;
use crate::table::Version;

/// By their locations.
pub(crate) type Manifests = HashMap<String, Arc<Manifest>>;

/// Makes `manifests` those of the current snapshot, reading only the ones that it lacks.
pub(crate) async fn refresh(manifests: &mut Manifests, table: &Version) -> Result<()> {
    let mut list = table.current_manifests().await?;
    list.retain(|it| it.has_added_files() || it.has_existing_files());
    let current = stream::iter(list).map(|file| {
        // One from before the table became version 3 gets its row ids later.
        let has_ids = |it: &&Arc<Manifest>| {
            file.first_row_id.is_none()
                || it
                    .entries()
                    .iter()
                    .all(|it| !it.is_alive() || it.data_file.first_row_id().is_some())
        };
        let known = manifests.get(&file.manifest_path).filter(has_ids).cloned();
        async move {
            let manifest = match known {
                Some(known) => known,
                None => table.manifest(&file).await?,
            };
            Ok::<_, Error>((file.manifest_path, manifest))
        }
    });
    *manifests = current.buffer_unordered(CONCURRENCY).try_collect().await?;
    Ok(())
}

pub(crate) async fn read(table: &Version) -> Result<Manifests> {
    let mut manifests = Manifests::new();
    refresh(&mut manifests, table).await.map(|()| manifests)
}

/// A live entry, and the manifest that it is in.
#[derive(Clone, Copy)]
pub(crate) struct Listed<'a> {
    pub entry: &'a ManifestEntry,
    pub manifest: &'a str,
    pub layout: &'a ManifestMetadata,
}

impl<'a> Listed<'a> {
    pub fn file(&self) -> &'a DataFile {
        self.entry.data_file()
    }

    pub fn spec_id(&self) -> i32 {
        self.layout.partition_spec.spec_id()
    }

    pub fn layout(&self) -> Layout {
        Layout { schema: self.layout.schema.clone(), spec: self.layout.partition_spec.clone() }
    }

    /// The partition that a shared delete file is for, unless it is for all.
    pub fn reach(&self) -> Option<Partition> {
        Some(self.partition())
            .filter(|_| !self.is_equality() || !self.layout.partition_spec.is_unpartitioned())
    }

    /// The last sequence number of the data that a shared delete file applies to.
    pub fn applies_until(&self) -> i64 {
        self.sequence() - i64::from(self.is_equality())
    }

    pub fn is_equality(&self) -> bool {
        self.entry.content_type() == DataContentType::EqualityDeletes
    }

    /// Its values are in the widest types that their columns can be promoted to.
    pub fn partition(&self) -> Partition {
        let widened = self.file().partition().iter().map(|value| match value? {
            Literal::Primitive(PrimitiveLiteral::Int(it)) => Some(Literal::long(*it)),
            Literal::Primitive(PrimitiveLiteral::Float(it)) => Some(Literal::double(it.0)),
            other => Some(other.clone()),
        });
        (self.spec_id(), widened.collect())
    }

    pub fn sequence(&self) -> i64 {
        self.entry.sequence_number.unwrap_or_default()
    }
}

/// The id of a partitioning, and its values.
pub(crate) type Partition = (i32, Struct);

/// Tells which data files some shared delete files apply to.
pub(crate) fn reached_by<'a>(
    shared: impl Iterator<Item = Listed<'a>>,
) -> impl Fn(&Listed<'a>) -> bool {
    let until = shared.map(|it| (it.reach(), it.applies_until())).into_grouping_map().max();
    move |data| {
        [None, Some(data.partition())]
            .iter()
            .any(|it| until.get(it).is_some_and(|it| *it >= data.sequence()))
    }
}

pub(crate) struct Data<'a> {
    pub listed: Listed<'a>,
    /// Those that apply to this file alone.
    pub own_deletes: Vec<(DeleteFile, Listed<'a>)>,
    /// Those that another engine wrote for its whole partition.
    shared_deletes: Vec<DeleteFile>,
}

impl Data<'_> {
    pub fn deletes(&self) -> impl Iterator<Item = &DeleteFile> {
        let own = || self.own_deletes.iter().map(|(file, _)| file);
        let has_vector = own().any(DeleteFile::is_vector);
        own().chain(&self.shared_deletes).filter(move |it| it.is_vector() || !has_vector)
    }
}

pub(crate) struct Inventory<'a> {
    /// Oldest first.
    pub data: Vec<Data<'a>>,
    pub by_location: HashMap<&'a str, usize>,
    /// Delete files whose data file is gone, as a compaction may leave them.
    pub dangling: Vec<Listed<'a>>,
    /// Another engine's, which are not for one data file: equality deletes, and positions in many.
    pub shared: Vec<Listed<'a>>,
}

impl<'a> Inventory<'a> {
    /// Adds a data file that no snapshot has yet.
    pub fn push(&mut self, entry: &'a ManifestEntry, layout: &'a ManifestMetadata) {
        self.by_location.insert(entry.file_path(), self.data.len());
        let listed = Listed { entry, manifest: "", layout };
        self.data.push(Data { listed, own_deletes: vec![], shared_deletes: vec![] });
    }

    pub fn has_equality_deletes(&self) -> bool {
        self.shared.iter().any(Listed::is_equality)
    }

    /// For finding rows by their keys.
    pub fn without_equality_deletes(manifests: &'a Manifests) -> Result<Self> {
        Some(Self::new(manifests)).filter(|it| !it.has_equality_deletes()).ok_or_else(|| {
            Error::failed("updating a table with equality deletes is not supported")
                .with_help("`OPTIMIZE` folds them in")
        })
    }

    pub fn new(manifests: &'a Manifests) -> Self {
        let listed = manifests.iter().flat_map(|(location, manifest)| {
            let alive = manifest.entries().iter().filter(|entry| entry.is_alive());
            alive.map(|entry| Listed { entry, manifest: location, layout: manifest.metadata() })
        });
        let (mut data, deletes): (Vec<_>, Vec<_>) =
            listed.partition(|it| it.entry.content_type() == DataContentType::Data);
        data.sort_by_key(|it| (it.entry.sequence_number, it.file().file_path()));
        let by_location: HashMap<_, _> =
            data.iter().map(|it| it.file().file_path()).zip(0..).collect();
        let unmarked = |listed| Data { listed, own_deletes: vec![], shared_deletes: vec![] };
        let mut data: Vec<_> = data.into_iter().map(unmarked).collect();

        let (mut dangling, mut shared) = (Vec::new(), HashMap::<_, Vec<_>>::new());
        let (mut others, deletes): (Vec<_>, Vec<_>) =
            deletes.into_iter().partition(Listed::is_equality);
        for listed in deletes {
            let file = DeleteFile::from(listed.file());
            match file.data_file.as_deref().map(|it| by_location.get(it)) {
                Some(Some(index)) => data[*index].own_deletes.push((file, listed)),
                Some(None) => dangling.push(listed),
                None => {
                    others.push(listed);
                    let partition = listed.partition();
                    shared.entry(partition).or_default().push((file, listed.entry.sequence_number));
                }
            }
        }
        for Data { listed, shared_deletes, .. } in &mut data {
            let files = shared.get(&listed.partition()).into_iter();
            let later = files.flatten().filter(|it| it.1 >= listed.entry.sequence_number);
            shared_deletes.extend(later.map(|(file, _)| file.clone()));
        }
        Self { data, by_location, dangling, shared: others }
    }
}
