//! The data files of a table's current snapshot, each with the delete files that apply to it.

use std::collections::HashMap;
use std::sync::Arc;

use freshet_core::{Error, Result};
use futures::{StreamExt, TryStreamExt, stream};
use iceberg::spec::{DataContentType, DataFile, Manifest, ManifestEntry, ManifestMetadata};

use crate::deletes::DeleteFile;
use crate::io::CONCURRENCY;
use crate::table::Version;

/// By their locations.
pub(super) type Manifests = HashMap<String, Arc<Manifest>>;

/// Makes `manifests` those of the current snapshot, reading only the ones that it lacks.
pub(super) async fn refresh(manifests: &mut Manifests, table: &Version) -> Result<()> {
    let mut list = match table.metadata.current_snapshot() {
        Some(snapshot) => table.manifests(snapshot).await?,
        None => Vec::new(),
    };
    list.retain(|it| it.has_added_files() || it.has_existing_files());
    let current = stream::iter(list).map(|file| {
        let known = manifests.get(&file.manifest_path).cloned();
        async move {
            let manifest = match known {
                Some(known) => known,
                None => Arc::new(table.manifest(&file).await?),
            };
            Ok::<_, Error>((file.manifest_path, manifest))
        }
    });
    *manifests = current.buffer_unordered(CONCURRENCY).try_collect().await?;
    Ok(())
}

/// A live entry, and the manifest that it is in.
#[derive(Clone, Copy)]
pub(super) struct Listed<'a> {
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
}

pub(super) struct Data<'a> {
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

pub(super) struct Inventory<'a> {
    /// Oldest first.
    pub data: Vec<Data<'a>>,
    pub by_location: HashMap<&'a str, usize>,
    /// Delete files whose data file is gone, as a compaction may leave them.
    pub dangling: Vec<Listed<'a>>,
}

impl<'a> Inventory<'a> {
    /// Adds a data file that no snapshot has yet.
    pub fn push(&mut self, entry: &'a ManifestEntry, layout: &'a ManifestMetadata) {
        self.by_location.insert(entry.file_path(), self.data.len());
        let listed = Listed { entry, manifest: "", layout };
        self.data.push(Data { listed, own_deletes: vec![], shared_deletes: vec![] });
    }

    pub fn new(manifests: &'a Manifests) -> Result<Self> {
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
        for listed in deletes {
            if listed.entry.content_type() == DataContentType::EqualityDeletes {
                return Err(Error::failed(
                    "updating a table with equality deletes is not supported",
                )
                .with_help("rewrite its data and delete files with the engine that wrote them"));
            }
            let file = DeleteFile::from(listed.file());
            match file.data_file.as_deref().map(|it| by_location.get(it)) {
                Some(Some(index)) => data[*index].own_deletes.push((file, listed)),
                Some(None) => dangling.push(listed),
                None => {
                    let partition = (listed.spec_id(), listed.file().partition());
                    shared.entry(partition).or_default().push((file, listed.entry.sequence_number));
                }
            }
        }
        for Data { listed, shared_deletes, .. } in &mut data {
            let files = shared.get(&(listed.spec_id(), listed.file().partition())).into_iter();
            let later = files.flatten().filter(|it| it.1 >= listed.entry.sequence_number);
            shared_deletes.extend(later.map(|(file, _)| file.clone()));
        }
        Ok(Self { data, by_location, dangling })
    }
}
