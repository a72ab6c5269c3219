//! Gives a pipeline a table's rows, and then its diffs. Where those don't lead on from the pipeline's position, as after the
//! archive was replaced, it gives all rows again, and the pipeline keeps the difference.

use freshet_core::journal::Currency;
use freshet_core::{Error, Result, options};
use freshet_live::relay::{Lane, Stand};
use freshet_store::Store;

use crate::connection::{Archives, TableOptions, table_id};
use crate::files;
use crate::manifest::{Entry, Manifest};
use crate::replay::{Replay, comes};
use crate::source::chain;

pub async fn run(archives: Archives, mut lane: Lane, until_caught_up: bool) -> Result<()> {
    let options: TableOptions = options::parse(&lane.selection.options)?;
    let (folder, interval) = (
        archives.folder(&table_id(&options.table)?)?,
        archives.following(&options).filter(|_| !until_caught_up),
    );
    let mut has_arrived = false;
    loop {
        match Manifest::read(&folder).await? {
            Some(manifest) => {
                let chain = chain(&manifest, options.position)?;
                let is_news = catch_up(&folder, chain, &mut lane).await?;
                if is_news || !has_arrived {
                    lane.arrive(stand(&chain[chain.len() - 1]), interval.is_none()).await;
                }
                lane.note(Currency::Current);
                has_arrived = true;
            }
            None if interval.is_some() => lane.note(Currency::CutOff),
            None => {
                return Err(Error::unavailable(format!(
                    "the archive {} has gone",
                    folder.location()
                )));
            }
        }
        let Some(interval) = interval else { return Ok(()) };
        tokio::time::sleep(interval).await;
    }
}

fn stand(entry: &Entry) -> Stand {
    Stand { position: entry.position, reaches: Some(Default::default()), view: None }
}

/// True if it gave anything.
async fn catch_up(folder: &Store, chain: &[Entry], lane: &mut Lane) -> Result<bool> {
    let layout = chain[0].layout().ok_or_else(|| Error::internal("a chain has no snapshot"))?;
    let (columns, had) =
        (lane.columns(layout)?, chain.iter().rposition(|it| Some(it.position) == lane.position));
    if had == Some(chain.len() - 1) {
        return Ok(false);
    }
    lane.note(Currency::Behind);
    let Some(had) = had else {
        let mut replay = Replay::new(folder, chain).await?;
        lane.begin_copy().await?;
        while let Some(rows) = replay.next().await? {
            lane.give(rows.project(&columns)?, std::iter::repeat(true)).await;
        }
        lane.end_copy().await;
        return Ok(true);
    };
    for file in chain[had + 1..].iter().flat_map(|it| &it.files) {
        for rows in files::read(folder, file, layout.change_schema()).await? {
            lane.give(rows.project(&columns)?, comes(&rows)?).await;
        }
    }
    Ok(true)
}
