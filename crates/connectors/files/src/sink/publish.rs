//! Gives the files that are due their names. Doing it again changes nothing.
//!
//! A pipeline's file is named like `clicks-0a1b2c3d-0000000042-00000.json`: the pipeline, its life, the
//! checkpoint and a number. A statement's is `part-`, an id and a number.

use std::io::Read;

use arrow::datatypes::Schema;
use bytes::{Buf, Bytes};
use freshet_core::options::Options;
use freshet_core::retry::retry;
use freshet_core::sink::SinkWriter;
use freshet_core::{Error, Result};
use freshet_store::{Store, is_missing};
use futures::future::{join_all, try_join_all};
use futures::{StreamExt, TryStreamExt, stream};
use object_store::ObjectStoreExt;
use parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;
use tokio::runtime::Handle;

use super::ledger::{Group, Kind, Ledger, PIECES, life_of};
use crate::export::Export;
use crate::names::file_name;

const AT_ONCE: usize = 4;
/// A piece is in memory while it is joined, so larger files take turns.
const LARGE_BYTES: u64 = 32 << 20;
/// One by one, a bucket would take longer over a file of 20,000 pieces than a commit may.
const PIECES_AT_ONCE: usize = 32;
/// A larger piece is read only when its turn has come.
const SMALL_BYTES: u64 = 1 << 20;

/// `pipeline` is empty for a statement.
pub async fn all(
    ledger: &Ledger,
    pipeline: &str,
    (folder, own): (&Store, &Store),
    runtime: &Handle,
) -> Result<()> {
    let Some(stamp) = ledger.stamp else { return Ok(()) };
    let (id, life, pieces) = (stamp.uuid.simple(), life_of(stamp), own.child(PIECES));
    for name in if ledger.replaced.is_empty() { Vec::new() } else { folder.list().await? } {
        if writer_of(&name, pipeline)
            .is_some_and(|life| ledger.replaced.iter().any(|it| it == life))
        {
            folder.delete(&name).await?;
        }
    }
    let stem = match pipeline {
        "" => format!("part-{id}"),
        _ => format!("{pipeline}-{life}-{:010}", stamp.checkpoint),
    };
    let files = Vec::from_iter(ledger.due.iter().enumerate().map(|(nth, group)| {
        let to = folder.child(&format!("{}{stem}-{nth:05}.{}", group.folder, group.kind.extension));
        one(group.clone(), pieces.clone(), to, runtime.clone())
    }));
    let is_large = ledger.due.iter().any(|it| it.pieces.len() > 1 && it.bytes > LARGE_BYTES);
    stream::iter(files).buffer_unordered(if is_large { 1 } else { AT_ONCE }).try_collect().await
}

/// The life of this pipeline that wrote a file, unless that has been moved or renamed.
pub fn writer_of<'a>(path: &'a str, pipeline: &str) -> Option<&'a str> {
    let (rest, extension) =
        file_name(path).strip_prefix(pipeline)?.strip_prefix('-')?.split_once('.')?;
    let format = extension.trim_end_matches(".gz").trim_end_matches(".zst");
    if !["json", "csv", "parquet"].contains(&format)
        || !path.rsplit('/').skip(1).all(|it| it.contains('='))
    {
        return None;
    }
    let is_number =
        |it: &str, digits| it.len() >= digits && it.bytes().all(|it| it.is_ascii_digit());
    match rest.split('-').collect::<Vec<_>>()[..] {
        [life, checkpoint, nth]
            if life.len() == 8 && is_number(checkpoint, 10) && is_number(nth, 5) =>
        {
            Some(life)
        }
        _ => None,
    }
}

async fn one(group: Group, pieces: Store, to: Store, runtime: Handle) -> Result<()> {
    let (Some(first), objects) = (group.pieces.first(), pieces.objects()) else { return Ok(()) };
    let is_there = || async {
        match objects.head(&pieces.path(first)).await {
            Err(error) if is_missing(&error) => Ok(false),
            found => found.map(|_| true).map_err(|it| pieces.explain(first, it)),
        }
    };
    if !retry("look", is_there).await? {
        return Ok(());
    }
    let joined = (group.pieces.len() > 1).then(|| uuid::Uuid::new_v4().to_string());
    if let Some(name) = joined.clone() {
        let (group, pieces, own) = (group.clone(), pieces.clone(), runtime.clone());
        runtime.spawn_blocking(move || join(&group, &pieces, &name, &own)).await??;
    }
    let from = pieces.path(joined.as_ref().unwrap_or(first));
    retry("copy", || async {
        objects.copy(&from, to.root()).await.map_err(|it| to.explain("", it))
    })
    .await?;
    // While the first is there, all must be.
    pieces.delete(first).await?;
    let rest = Vec::from_iter(group.pieces.iter().skip(1).chain(&joined));
    for names in rest.chunks(PIECES_AT_ONCE) {
        let deletes = Vec::from_iter(names.iter().map(|it| pieces.delete(it)));
        try_join_all(deletes).await?;
    }
    Ok(())
}

/// `None` if it is large, or this one attempt fails.
async fn read_ahead(pieces: &Store, name: &str) -> Option<Bytes> {
    let found = pieces.objects().get(&pieces.path(name)).await.ok();
    found.filter(|it| it.meta.size <= SMALL_BYTES)?.bytes().await.ok()
}

/// Begins a piece. It has no extension, so that no glob for data finds it.
pub fn begin(
    kind: &Kind,
    piece: Store,
    columns: arrow::datatypes::SchemaRef,
    has_header: bool,
    runtime: &Handle,
) -> Result<Export> {
    let header = kind.extension.starts_with("csv").then(|| ("header".into(), has_header.into()));
    let options = Options::from_iter([("overwrite".into(), true.into())].into_iter().chain(header));
    Export::begin(&format!(".{}", kind.extension), piece, columns, &options, runtime.clone())
}

/// Makes one piece of a group's. It needs nothing of the table, which may have changed since.
fn join(
    Group { kind, pieces: names, .. }: &Group,
    pieces: &Store,
    joined: &str,
    runtime: &Handle,
) -> Result<()> {
    let mut export = None::<Export>;
    let ahead = names
        .chunks(PIECES_AT_ONCE)
        .flat_map(|some| runtime.block_on(join_all(some.iter().map(|it| read_ahead(pieces, it)))));
    for (nth, (name, read)) in names.iter().zip(ahead).enumerate() {
        let place = || pieces.child(name).location();
        let read = if read.is_some() { read } else { runtime.block_on(pieces.get(name))? };
        let bytes = read.ok_or_else(|| Error::data("it is missing").context(place()))?;
        let mut open = |columns| match export.take() {
            Some(export) => Ok(export),
            None => begin(kind, pieces.child(joined), columns, false, runtime),
        };
        let copied = if kind.extension == "parquet" {
            let reader = ParquetRecordBatchReaderBuilder::try_new(bytes)
                .map_err(|it| Error::data(it).context(place()))?;
            let mut to = open(reader.schema().clone())?;
            let mut batches = reader.build().map_err(Error::data)?;
            batches.try_for_each(|it| to.write(&it?)).map(|()| to)
        } else {
            let mut to = open(Schema::empty().into())?;
            copy_text(bytes, kind, nth > 0, &mut to).map(|()| to)
        };
        export = Some(copied.map_err(|it| it.context(place()))?);
    }
    let done = export.as_mut().map(Export::prepare).transpose()?.flatten();
    done.map_or(Ok(()), |it| runtime.block_on(it).map(drop))
}

fn copy_text(bytes: Bytes, kind: &Kind, skips_header: bool, to: &mut Export) -> Result<()> {
    let mut text: Box<dyn Read> = match kind.extension.rsplit('.').next() {
        Some("gz") => Box::new(flate2::read::GzDecoder::new(bytes.reader())),
        Some("zst") => Box::new(zstd::Decoder::new(bytes.reader())?),
        _ => Box::new(bytes.reader()),
    };
    let skipped = if skips_header { kind.header_bytes } else { 0 };
    std::io::copy(&mut text.by_ref().take(skipped), &mut std::io::sink())?;
    let mut buffer = vec![0; 256 << 10];
    loop {
        match text.read(&mut buffer)? {
            0 => return Ok(()),
            length => to.write_text(&buffer[..length])?,
        }
    }
}
