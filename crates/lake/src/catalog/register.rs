//! Finds tables by their files, and puts them into a catalog.

use std::collections::BTreeMap;

use freshet_core::retry::retry;
use freshet_core::{Cause, Error, Result};
use itertools::Itertools;
use percent_encoding::percent_decode_str;

use super::Backend;
use crate::io::{explain, location_of};
use crate::table::{Version, is_metadata_file};
use crate::{Lake, TableName};

/// What lies in one folder of a warehouse.
pub struct Found {
    /// As the folder suggests it.
    pub name: TableName,
    /// Its newest metadata file.
    pub metadata: Result<String>,
}

fn folder_of(metadata_file: &str) -> &str {
    metadata_file.rsplit_once("/metadata/").map_or("", |it| it.0)
}

impl Lake {
    /// Where new tables go, unless the catalog chooses.
    pub fn warehouse(&self) -> Option<&str> {
        match &self.backend {
            Backend::Pointers { warehouse, .. } => Some(warehouse),
            Backend::Rest(_) => None,
        }
    }

    /// Adds a table by a metadata file, or by its folder. Gives the file.
    pub async fn register(&self, name: &TableName, location: &str) -> Result<String> {
        let store = self.files.open(location)?;
        let file = match is_metadata_file(location) {
            true => location_of(&store),
            false => {
                let folder = store.child("metadata");
                let files = folder.list().await?.into_iter().filter(|it| is_metadata_file(it));
                self.newest(name, files.map(|it| location_of(&folder.child(&it))).collect()).await?
            }
        };
        if let Some(other) = self
            .folders()
            .await?
            .remove(folder_of(&self.files.open(&file)?.location()))
            .filter(|it| it != name)
        {
            return Err(Error::invalid(format!(
                "those files are {other}'s, and dropping either table would delete them"
            ))
            .because(Cause::Conflict));
        }
        self.adopt(name, file).await
    }

    /// The same, for a file that [`Self::discover`] has found.
    pub async fn adopt(&self, name: &TableName, file: String) -> Result<String> {
        name.folder()?;
        Version::forget(&self.files, name);
        let metadata = Version::read(&self.files, name, &file).await?.metadata;
        // Whoever drops or vacuums the table deletes what is in its folder.
        let (folder, place) =
            (self.files.open(metadata.location())?, self.files.open(&file)?.location());
        if folder.location() != folder_of(&place)
            || !folder.contains(&self.files.open(&metadata.metadata_location().map_err(explain)?)?)
        {
            return Err(Error::invalid(format!(
                "{file} is of a table that keeps its metadata elsewhere"
            ))
            .with_help(format!(
                "locations are absolute, and it must lie in {}/metadata",
                metadata.location()
            )));
        }
        let is_added = match &self.backend {
            Backend::Pointers { catalog, .. } => {
                retry("register a table", || catalog.create(name, &file)).await?
            }
            Backend::Rest(rest) => retry("register a table", || rest.register(name, &file)).await?,
        };
        match is_added || self.pointer(name).await?.as_ref() == Some(&file) {
            true => Ok(file),
            false => Err(Error::invalid(format!("{name} already exists")).because(Cause::Conflict)),
        }
    }

    /// The tables in `warehouse/namespace/table` that the catalog has under no name.
    pub async fn discover(&self, warehouse: &str) -> Result<Vec<Found>> {
        let (root, mut folders) = (self.files.open(warehouse)?, BTreeMap::<_, Vec<_>>::new());
        for file in root.list().await?.iter().filter(|it| is_metadata_file(it)) {
            if let Some((folder, _)) = file.rsplit_once("/metadata/") {
                folders.entry(folder.to_owned()).or_default().push(location_of(&root.child(file)));
            }
        }
        if folders.is_empty() {
            return Err(Error::invalid(format!(
                "there is no Iceberg table in {}",
                root.location()
            ))
            .because(Cause::Missing));
        }
        let (taken, mut named) = (self.folders().await?, BTreeMap::<_, Vec<_>>::new());
        for (folder, files) in
            folders.into_iter().filter(|it| !taken.contains_key(&root.child(&it.0).location()))
        {
            let Some((namespace, table)) = folder.rsplit_once('/') else { continue };
            let text = |it: &str| percent_decode_str(it).decode_utf8_lossy().into_owned();
            // Hive's layout, and ours for a folder that was taken.
            let (namespace, table) =
                (namespace.trim_end_matches(".db"), table.split('+').next().unwrap_or(table));
            let name = TableName::new(namespace.split('/').map(text).join("."), text(table))
                .within(&self.name);
            named.entry(name).or_default().push(files);
        }
        let mut found = Vec::new();
        for (name, folders) in named {
            let metadata = match <[_; 1]>::try_from(folders) {
                Ok([files]) => self.newest(&name, files).await,
                Err(all) => Err(Error::invalid(format!(
                    "any of these may have that name, after a rename, so register each by its folder: {}",
                    all.iter().map(|it| folder_of(&it[0])).join(", ")
                ))),
            };
            found.push(Found { name, metadata });
        }
        Ok(found)
    }

    /// Its tables, by their folders.
    async fn folders(&self) -> Result<BTreeMap<String, TableName>> {
        let mut all = BTreeMap::new();
        for name in self.tables().await? {
            let file = self.pointer(&name).await?.and_then(|it| self.files.open(&it).ok());
            all.extend(file.map(|it| (folder_of(&it.location()).into(), name)));
        }
        Ok(all)
    }

    /// The one that comes after all others. A commit that was killed just before it landed leaves such
    /// a file too, which is whole, and as good as landed.
    async fn newest(&self, name: &TableName, files: Vec<String>) -> Result<String> {
        let number = |file: &String| {
            let name = file.rsplit('/').next()?.trim_start_matches('v');
            name[..name.find(['-', '.'])?].parse::<u64>().ok()
        };
        let mut rivals = Vec::new();
        for file in files.iter().max_set_by_key(|it| number(it)) {
            rivals.push(Version::read(&self.files, name, file).await?);
        }
        match &rivals[..] {
            [] => {
                Err(Error::invalid("there is no Iceberg table there: it has no `metadata` files")
                    .because(Cause::Missing))
            }
            [only] => Ok(only.location.clone()),
            all => Err(Error::failed(format!(
                "any of these may be its newest metadata file: {}",
                all.iter().map(|it| &it.location).join(", ")
            ))
            .with_help("register the right one by its location")),
        }
    }
}
