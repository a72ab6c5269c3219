//! Views as tables. A batch reads one snapshot. A pipeline follows a view's checkpointed changes, and another view all that
//! are shown; but its checkpoints then wait for those of the views that it reads.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use freshet_core::condition::Condition;
use freshet_core::connector::{Connection, TableRequest};
use freshet_core::database::{Database, Follow, Followed, TableId};
use freshet_core::journal::{Currency, Journal};
use freshet_core::options::Options;
use freshet_core::sink::Sink;
use freshet_core::source::{
    self, Block, Decoded, Partition, PartitionReader, ReadRequest, Source, Watcher,
};
use freshet_core::{Error, Result};
use tokio::runtime::Handle;

use crate::relay::{self, Lane, Stand};
use crate::{Filter, Layout, News, Scan, Snapshot, View};

/// What checkpoints call the connection to all views. No connection of a user's has such a name.
pub const VIEWS: &str = "(views)";
/// A view grows stale with time alone, and tells nobody.
const STALE_CHECK: Duration = Duration::from_millis(500);
const STEP_BYTES: usize = 4 << 20;

type Find = dyn Fn(&str) -> Result<Arc<View>> + Send + Sync;

/// All views, as one database.
#[derive(Clone)]
pub struct Views {
    pub find: Arc<Find>,
    pub runtime: Handle,
    /// How long a batch waits for one that is loading.
    pub patience: Duration,
}

/// One view, with the layout that a statement is bound to.
#[derive(Clone)]
struct Bound {
    views: Views,
    name: String,
    layout: Arc<Layout>,
    filter: Filter,
    /// All of a statement's scans read the same.
    snapshot: Arc<OnceLock<Result<Arc<Snapshot>>>>,
}

impl Views {
    /// A connection that has only this view.
    pub fn table(&self, name: &str, layout: Arc<Layout>) -> Arc<dyn Connection> {
        Arc::new(Bound {
            views: self.clone(),
            name: name.into(),
            layout,
            filter: Filter::default(),
            snapshot: Arc::default(),
        })
    }
}

impl Database for Views {
    fn follow(&self, follow: Follow) -> Result<Box<dyn Journal>> {
        let (find, patience) = (self.find.clone(), follow.patience);
        relay::start(follow, &self.runtime, |lane| {
            let view = find(lane.selection.table.as_deref().unwrap_or_default());
            async move { keep_following(view?, lane, patience).await }
        })
    }

    fn has_whole_copies(&self) -> bool {
        true
    }
}

/// Without `patience`, it doesn't wait for the view's checkpoints.
async fn keep_following(view: Arc<View>, mut lane: Lane, patience: Duration) -> Result<()> {
    let (mut moved, mut told, is_eager) = (view.moved.subscribe(), None, patience.is_zero());
    let stand =
        |position, reaches| Stand { position, reaches, view: is_eager.then(|| view.clone()) };
    let is_usable =
        async |position| Ok::<_, Error>(is_eager || view.settle(position, patience).await?);
    // The rows of an earlier query are shown while those of the next are loading.
    let is_outdated = |lane: &Lane, layout: &Layout| {
        lane.columns(layout).is_err() && view.layout().is_some_and(|it| lane.columns(&it).is_ok())
    };
    loop {
        match view.since(lane.position, STEP_BYTES)? {
            News::Snapshot(shown) if !is_outdated(&lane, shown.layout()) => {
                let (layout, position) = (shown.layout().clone(), shown.position);
                let columns = lane.columns(&layout)?;
                lane.note(Currency::Behind);
                if is_usable(position).await? {
                    lane.begin_copy().await?;
                    told = Some(shown.reaches.clone());
                    let mut scan = Scan::new(shown, Filter::default());
                    while !scan.is_done() {
                        lane.give(
                            layout.decode_some(scan.rows(usize::MAX).iter(), &columns)?,
                            std::iter::repeat(true),
                        )
                        .await;
                    }
                    lane.end_copy().await;
                    lane.arrive(stand(position, told.clone().flatten()), false).await;
                    continue;
                }
            }
            News::Steps(mut steps) => {
                if is_usable(steps[0].to).await? {
                    steps.truncate(steps.partition_point(|it| is_eager || view.is_settled(it.to)));
                    let (layout, to) = (&steps[0].layout, steps[steps.len() - 1].to);
                    let (columns, net) =
                        (lane.columns(layout)?, layout.net(steps.iter().map(|it| &*it.delta)));
                    for copies in Layout::copies(&net).collect::<Vec<_>>() {
                        let comes = Vec::from_iter(copies.iter().map(|it| it.1));
                        lane.give(
                            layout.decode_some(copies.into_iter().map(|it| it.0), &columns)?,
                            comes,
                        )
                        .await;
                    }
                    told = view
                        .snapshot()
                        .filter(|it| it.position == to)
                        .map(|it| it.reaches.clone())
                        .or(told);
                    lane.arrive(stand(to, told.clone().flatten()), false).await;
                    continue;
                }
            }
            News::Nothing(shown) => {
                if told.as_ref().is_none_or(|it| is_eager && *it != shown.reaches) {
                    told = Some(shown.reaches.clone());
                    lane.arrive(stand(shown.position, shown.reaches.clone()), false).await;
                }
                lane.note(if view.is_stale() { Currency::CutOff } else { Currency::Current });
            }
            News::Loading | News::Snapshot(_) => lane.note(Currency::CutOff),
        }
        _ = tokio::time::timeout(STALE_CHECK, moved.changed()).await;
    }
}

impl Connection for Bound {
    fn source(&self, _: &TableRequest) -> Result<Arc<dyn Source>> {
        Ok(Arc::new(self.clone()))
    }

    fn sink(&self, _: SchemaRef, _: &Options) -> Result<Arc<dyn Sink>> {
        Err(Error::invalid(format!("{} is a view, which can't be written", self.name)))
    }
}

impl Bound {
    fn snapshot(&self) -> Result<Arc<Snapshot>> {
        let read = || {
            let shown = self
                .views
                .runtime
                .block_on((self.views.find)(&self.name)?.read(&[], self.views.patience))?;
            match *shown.layout() == self.layout {
                true => Ok(shown),
                false => Err(Error::unavailable(format!(
                    "the columns of the view {} have just changed",
                    self.name
                ))),
            }
        };
        self.snapshot.get_or_init(read).clone()
    }
}

impl Source for Bound {
    fn schema(&self) -> SchemaRef {
        self.layout.schema.clone()
    }

    fn followed(&self) -> Option<Result<Followed>> {
        Some(Ok(Followed {
            connection: VIEWS.into(),
            database: Arc::new(self.views.clone()),
            table: TableId { schema: String::new(), name: self.name.clone() },
            options: Options::new(),
            key: self.layout.key.clone().unwrap_or_default(),
        }))
    }

    fn filtered(&self, condition: &Condition) -> Option<Arc<dyn Source>> {
        let filter = Some(Filter::around(&self.layout, condition)).filter(|it| !it.is_empty())?;
        Some(Arc::new(Self { filter, ..self.clone() }))
    }

    fn access(&self) -> Option<String> {
        let shown = (self.views.find)(&self.name)
            .ok()?
            .snapshot()
            .filter(|it| *it.layout() == self.layout)?;
        Scan::access(&shown.table, &self.filter)
    }

    fn describe(&self) -> String {
        format!("the materialized view {}", self.name)
    }

    fn is_bounded(&self) -> bool {
        true
    }

    fn list(&self) -> Result<Vec<Partition>> {
        let version = self.snapshot()?.position.to_string().into();
        Ok(vec![Partition { key: self.name.as_str().into(), version, bytes: 0, modified: 0 }])
    }

    fn watch(&self, _: &[Partition], _: Watcher) -> Result<Box<dyn Send>> {
        Err(Error::internal("a view is followed through its journal"))
    }

    fn open(&self, _: &Partition, request: &ReadRequest) -> Box<dyn PartitionReader> {
        let scan = self.snapshot().map(|it| Scan::new(it, self.filter.clone()));
        Box::new(Reader { scan, name: self.name.as_str().into(), columns: request.columns.clone() })
    }

    fn still_has(&self, _: &str) -> Result<bool> {
        Ok(true)
    }
}

struct Reader {
    scan: Result<Scan>,
    name: Arc<str>,
    columns: Arc<[usize]>,
}

impl PartitionReader for Reader {
    fn next(&mut self) -> Result<Option<Block>> {
        let scan = self.scan.as_mut().map_err(|it| it.clone())?;
        while !scan.is_done() {
            let (rows, layout, columns) =
                (scan.rows(usize::MAX), scan.layout().clone(), self.columns.clone());
            if !rows.is_empty() {
                return Ok(Some(block_of(self.name.clone(), move || {
                    layout.decode_some(rows.iter(), &columns)
                })));
            }
        }
        Ok(None)
    }

    fn bytes_done(&self) -> u64 {
        0
    }
}

/// A block for a batch query, of rows that have no record but themselves.
pub fn block_of(
    table: Arc<str>,
    rows: impl FnOnce() -> Result<RecordBatch> + Send + 'static,
) -> Block {
    struct Rows(Arc<str>, RecordBatch);

    impl source::Records for Rows {
        fn record(&self, row: usize) -> source::Record {
            let mut text = Vec::new();
            _ = freshet_formats::encode::json_lines(&self.1.slice(row, 1), &mut text);
            source::Record {
                position: self.0.to_string(),
                payload: freshet_formats::payload(text.trim_ascii_end()),
            }
        }
    }

    let decode = move || {
        rows().map(|rows| Decoded {
            records: Box::new(Rows(table, rows.clone())),
            rows,
            bad: Vec::new(),
        })
    };
    Block { end: source::Position(Box::default()), decode: Box::new(decode) }
}
