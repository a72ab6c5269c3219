//! A scan must give what the same query gives on the same rows in memory.

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::compute::cast;
use arrow::util::pretty::pretty_format_batches;
use datafusion::datasource::MemTable;
use datafusion::prelude::{SessionConfig, SessionContext};
use freshet_core::Secrets;
use freshet_core::connector::Surroundings;
use freshet_core::options::Options;
use freshet_core::sink::{Changes, Commit, Stamp, WriteRequest};
use freshet_core::time::Clock;
use freshet_lake::{Lake, PartitionBy, Shape, SqlCatalog, TableName};
use freshet_store::Stores;
use tempfile::TempDir;

const ROWS: &str = "
    SELECT nullif(value, 7) AS id,
        CAST(value % 3 AS INT) AS small,
        CASE WHEN value % 5 > 0 THEN 'a/b#c %' || (value % 4) || repeat('z', 70) END AS \"the text\",
        CASE WHEN value = 9 THEN CAST('NaN' AS DOUBLE) ELSE value / 2.0 END AS ratio,
        CAST(value * 1.25 AS DECIMAL(9, 2)) AS price,
        value % 2 = 0 AS even,
        arrow_cast(value * 43200000000 - 5, 'Timestamp(Microsecond, None)') AS ts,
        CAST(CAST(value AS INT) AS DATE) AS day,
        [named_struct('n', value, 'tags', ['x', NULL])] AS list,
        named_struct('inner', named_struct('n', value), 'label', 'l') AS pair,
        map(['k' || value], [value]) AS lookup
    FROM range(-8, 16)";

const FILTERS: &[&str] = &[
    "true",
    "id = 3",
    "3 > id",
    "id <> 3",
    "id IS NULL",
    "NOT (id > 2 AND ratio < 4)",
    "NOT (id IS NOT NULL OR even)",
    "id IN (1, 2, 3, 4, NULL)",
    "id IN (-7, 2, 5, 11, 400)",
    "id NOT IN (1, 2, 3, 4)",
    "id > -9223372036854775808 AND id < 9223372036854775807",
    "id > 2.5",
    "CAST(id AS VARCHAR) < '2'",
    "small < 1 OR NOT even",
    "ratio > 100",
    "ratio <> 4",
    "price = 2.5",
    "price >= CAST(-3.75 AS DECIMAL(9, 2))",
    "\"the text\" = 'a/b#c %1' || repeat('z', 70)",
    "\"the text\" > 'a/b#c %2'",
    "\"the text\" IS NULL",
    "ts >= arrow_cast(-86400000005, 'Timestamp(Microsecond, None)')",
    "ts < arrow_cast(86400000000, 'Timestamp(Microsecond, None)')",
    "ts > arrow_cast(0, 'Timestamp(Microsecond, None)')",
    "day BETWEEN DATE '1970-01-01' AND DATE '1970-01-04'",
    "pair['inner']['n'] = 4 OR list IS NULL",
];

struct Fixture {
    session: SessionContext,
    lake: Lake,
    _folder: TempDir,
}

impl Fixture {
    /// The same rows as `stored`, in the lake, and as `expected`, in memory.
    async fn new(partitions: &[(&str, &str, Option<u32>)]) -> Self {
        Self::with_deletes(partitions, 2, "false").await
    }

    /// Rows are written twice if they are `doubled`, and a second commit deletes one copy.
    async fn with_deletes(
        partitions: &[(&str, &str, Option<u32>)],
        version: u8,
        doubled: &str,
    ) -> Self {
        let folder = tempfile::Builder::new().prefix("a b#%é").tempdir().unwrap();
        let around = Surroundings::new(
            folder.path().into(),
            Secrets::new(|_| None),
            tokio::runtime::Handle::current(),
        );
        let catalog = Arc::new(SqlCatalog::sqlite(folder.path().join("catalog.db")));
        let lake = Lake::new(catalog, "lake".into(), Stores::new(around, vec![]), Clock::system());
        let session =
            SessionContext::new_with_config(SessionConfig::new().with_target_partitions(2));
        let rows = session.sql(ROWS).await.unwrap().collect().await.unwrap();
        let partitions = partitions.iter().map(|&(transform, column, width)| PartitionBy {
            transform: transform.into(),
            column: column.into(),
            width,
        });
        let options = Options::from_iter([("format_version".into(), version.into())]);
        let shape = Shape::new(&rows[0].schema(), &Vec::from_iter(partitions), &options);
        let (name, shape) = (TableName::new("test", "t"), shape.unwrap());
        let schema = shape.schema();
        let storable = |rows: &RecordBatch| {
            let columns = rows.columns().iter().zip(schema.fields());
            let columns = columns.map(|(column, field)| cast(column, field.data_type()).unwrap());
            RecordBatch::try_new(schema.clone(), columns.collect()).unwrap()
        };
        let rows: Vec<_> = rows.iter().map(storable).collect();
        let doubled =
            session.sql(&format!("SELECT * FROM ({ROWS}) WHERE {doubled}")).await.unwrap();
        let doubled: Vec<_> = doubled.collect().await.unwrap().iter().map(storable).collect();

        let sink = lake.create_sink(name.clone(), shape);
        let request = WriteRequest { changes: Changes::Unkeyed, writers: 1, ..Default::default() };
        for (checkpoint, (batches, weight)) in
            (1..).zip([([&doubled[..], &rows].concat(), 1), (doubled, -1)])
        {
            let mut writer = sink.open(&request).await.unwrap().remove(0);
            let prepared = tokio::task::spawn_blocking(move || {
                batches
                    .iter()
                    .for_each(|it| writer.change(it, &vec![weight; it.num_rows()]).unwrap());
                writer.prepare().unwrap()
            });
            let Some(work) = prepared.await.unwrap() else { break };
            let (work, stamp) =
                (vec![work.await.unwrap()], Stamp { uuid: Default::default(), checkpoint });
            let previous = (checkpoint > 1).then_some(Stamp { checkpoint: 1, ..stamp });
            sink.commit(&Commit { pipeline: None, stamp, previous, replace: false, work })
                .await
                .unwrap();
        }

        let stored = super::provider(lake.table(&name).await.unwrap().unwrap());
        session.register_table("stored", stored).unwrap();
        let expected = MemTable::try_new(schema, vec![rows]).unwrap();
        session.register_table("expected", Arc::new(expected)).unwrap();
        Self { session, lake, _folder: folder }
    }

    async fn show(&self, query: &str) -> String {
        let rows = self.session.sql(query).await.unwrap().collect().await.unwrap();
        pretty_format_batches(&rows).unwrap().to_string()
    }
}

#[tokio::test]
async fn skipping_files_never_changes_an_answer() {
    let layouts: [&[_]; 5] = [
        &[],
        &[("bucket", "id", Some(5)), ("day", "ts", None)],
        &[("identity", "the text", None), ("truncate", "id", Some(4)), ("identity", "even", None)],
        &[
            ("truncate", "the text", Some(8)),
            ("truncate", "price", Some(500)),
            ("year", "ts", None),
        ],
        &[("identity", "price", None), ("month", "day", None), ("hour", "ts", None)],
    ];
    for partitions in layouts {
        let fixture = Fixture::new(partitions).await;
        for filter in FILTERS {
            let query = |table| format!("SELECT * FROM {table} WHERE {filter} ORDER BY id");
            let (stored, expected) = (query("stored"), query("expected"));
            let (stored, expected) = (fixture.show(&stored).await, fixture.show(&expected).await);
            assert_eq!(stored, expected, "{filter}, partitioned by {partitions:?}");
        }
    }
}

#[tokio::test]
async fn deleted_rows_are_neither_read_nor_counted() {
    let others = [
        "SELECT count(*) FROM $",
        "SELECT count(*), count(id), min(id), max(id), sum(price) FROM $",
        "SELECT id FROM $ ORDER BY id DESC LIMIT 9",
        "SELECT count(*), count(DISTINCT day) FROM (SELECT day FROM $ LIMIT 20)",
        "SELECT count(DISTINCT day) FROM (SELECT day FROM $ WHERE small > -9 LIMIT 20)",
        "SELECT count(DISTINCT day) FROM (SELECT day, small FROM $ LIMIT 20) WHERE small > -9",
    ];
    let filtered = FILTERS.iter().map(|it| format!("SELECT * FROM $ WHERE {it} ORDER BY id"));
    let queries: Vec<_> = filtered.chain(others.map(String::from)).collect();
    for (version, partitions) in [(2, &[("identity", "even", None)][..]), (3, &[])] {
        let fixture = Fixture::with_deletes(partitions, version, "small <> 1").await;
        for query in &queries {
            let (stored, expected) =
                (query.replace('$', "stored AS t"), query.replace('$', "expected AS t"));
            let (stored, expected) = (fixture.show(&stored).await, fixture.show(&expected).await);
            assert_eq!(stored, expected, "{query}");
        }
    }
}

#[tokio::test]
async fn files_that_cannot_match_are_not_opened_and_a_count_opens_none() {
    let fixture = Fixture::new(&[("identity", "small", None)]).await;
    let table = fixture.lake.table(&TableName::new("test", "t")).await.unwrap().unwrap();
    let files = table.scan(&[], iceberg::expr::Predicate::AlwaysTrue).await.unwrap().plain;
    for file in files.iter().filter(|file| !file.file.store().location().contains("/small=2/")) {
        std::fs::remove_file(file.file.store().location()).unwrap();
    }
    assert!(fixture.show("SELECT sum(id) FROM stored WHERE NOT small < 2").await.contains(" 40 "));
    assert!(fixture.show("SELECT count(*) FROM stored").await.contains(" 24 "));
    let all = fixture.session.sql("SELECT id FROM stored").await.unwrap().collect().await;
    assert!(all.unwrap_err().to_string().contains("/small="));
}
