//! Blocks of remote files, on the local disk.
//!
//! Each block is a file with a checksum. Nothing is synced, since one that is torn, or that another
//! process has evicted, is simply fetched again. Its name says which bytes it has, so a release that cuts
//! other blocks misreads none. One that changes their form must change their names too.

use std::ops::Range;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use freshet_core::Result;
use freshet_keys::Cipher;
use itertools::Itertools;
use moka::notification::RemovalCause;
use moka::policy::EvictionPolicy;
use xxhash_rust::xxh3::xxh3_128;

const BLOCK_BYTES: u64 = 1 << 20;
const SUFFIX: &str = ".block";

pub(crate) struct DiskCache {
    folder: PathBuf,
    size: u64,
    cipher: Cipher,
    /// Each file's size. It is filled from the folder when it is first needed.
    index: OnceLock<moka::sync::Cache<PathBuf, u32>>,
}

impl DiskCache {
    pub fn new(folder: PathBuf, size: u64, cipher: Cipher) -> Self {
        Self { folder, size, cipher, index: OnceLock::new() }
    }

    fn index(&self) -> &moka::sync::Cache<PathBuf, u32> {
        self.index.get_or_init(|| {
            let index = moka::sync::Cache::builder()
                .max_capacity(self.size)
                .eviction_policy(EvictionPolicy::lru())
                .weigher(|_, size: &u32| *size)
                .eviction_listener(|path: Arc<PathBuf>, _, cause| {
                    if cause != RemovalCause::Replaced {
                        _ = std::fs::remove_file(&*path);
                    }
                })
                .build();
            let files = std::fs::read_dir(&self.folder).into_iter().flatten().flatten();
            let blocks = files.filter(|it| it.file_name().to_string_lossy().ends_with(SUFFIX));
            let blocks = blocks.filter_map(|it| Some((it.metadata().ok()?, it.path())));
            for (file, path) in blocks.sorted_by_key(|it| it.0.modified().ok()) {
                index.insert(path, file.len() as u32);
            }
            index
        })
    }

    fn load(&self, path: &PathBuf) -> Option<Bytes> {
        self.index().get(path)?;
        let mut block = Bytes::from(std::fs::read(path).ok()?);
        let checksum = block.split_off(block.len().checked_sub(4)?);
        (crc32fast::hash(&block).to_le_bytes() == *checksum)
            .then(|| self.cipher.open(block).ok())?
    }

    fn store(&self, path: PathBuf, block: Bytes) -> Result<()> {
        let block = &self.cipher.seal(block)?[..];
        let (index, bytes) =
            (self.index(), [block, &crc32fast::hash(block).to_le_bytes()].concat());
        std::fs::create_dir_all(&self.folder)?;
        index.insert(path.clone(), bytes.len() as u32);
        Ok(std::fs::write(path, bytes).map(|()| index.run_pending_tasks())?)
    }

    /// Ranges of the file that `name` stands for, which has `size` bytes. What is lacking is fetched.
    pub async fn read<F: Future<Output = Result<Vec<Bytes>>>>(
        self: &Arc<Self>,
        (name, size): (&str, u64),
        ranges: &[Range<u64>],
        fetch: impl FnOnce(Vec<Range<u64>>) -> F,
    ) -> Result<Vec<Bytes>> {
        let blocks = |it: &Range<u64>| it.start / BLOCK_BYTES..it.end.div_ceil(BLOCK_BYTES);
        if ranges.iter().any(|it| it.end > size || it.is_empty()) {
            return fetch(ranges.to_vec()).await;
        }
        let (numbers, file) = (
            ranges.iter().flat_map(blocks).sorted().dedup().collect_vec(),
            xxh3_128(name.as_bytes()),
        );
        let span = |number: u64| number * BLOCK_BYTES..size.min((number + 1) * BLOCK_BYTES);
        let path = |number: &u64| {
            let Range { start, end } = span(*number);
            self.folder.join(format!("{file:032x}-{size}-{start}-{end}{SUFFIX}"))
        };
        let (own, paths) = (self.clone(), numbers.iter().map(path).collect_vec());
        let mut found =
            tokio::task::spawn_blocking(move || paths.iter().map(|it| own.load(it)).collect_vec())
                .await?;
        let lacking = found.iter().positions(Option::is_none).collect_vec();
        if !lacking.is_empty() {
            let fetched = fetch(lacking.iter().map(|it| span(numbers[*it])).collect()).await?;
            let (own, new) = (
                self.clone(),
                lacking.iter().map(|it| path(&numbers[*it])).zip(fetched.clone()).collect_vec(),
            );
            let stored = tokio::task::spawn_blocking(move || {
                new.into_iter().try_for_each(|it| own.store(it.0, it.1))
            });
            if let Err(error) = stored.await? {
                tracing::debug!(%error, "could not write to the cache of data files");
            }
            lacking.into_iter().zip(fetched).for_each(|(at, block)| found[at] = Some(block));
        }
        let cut = |range: &Range<u64>| {
            let mut bytes = Vec::with_capacity((range.end - range.start) as usize);
            for number in blocks(range) {
                let (block, start) = (
                    found[numbers.partition_point(|it| *it < number)].as_deref(),
                    number * BLOCK_BYTES,
                );
                let part = range.start.saturating_sub(start) as usize
                    ..BLOCK_BYTES.min(range.end - start) as usize;
                let short = || freshet_core::Error::data("it is shorter than its manifest says");
                bytes.extend_from_slice(block.and_then(|it| it.get(part)).ok_or_else(short)?);
            }
            Ok(bytes.into())
        };
        ranges.iter().map(cut).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_block_is_found_only_under_the_name_of_its_bytes() {
        let (folder, file) = (tempfile::tempdir().unwrap(), xxh3_128(b"f"));
        let cache = || Arc::new(DiskCache::new(folder.path().into(), 1 << 20, Cipher::default()));
        for (name, wanted) in [("0", "fetched"), ("0-4", "fetched"), ("0-7", "storage")] {
            let [own, stored] =
                ["0-7", name].map(|it| folder.path().join(format!("{file:032x}-7-{it}{SUFFIX}")));
            _ = std::fs::remove_file(own);
            cache().store(stored, Bytes::from("storage")).unwrap();
            let fetch = |_| async { Ok(vec![Bytes::from("fetched")]) };
            let read = cache().read(("f", 7), &[0..3, 3..7], fetch).await.unwrap();
            assert_eq!(read.concat(), wanted.as_bytes());
        }
    }
}
