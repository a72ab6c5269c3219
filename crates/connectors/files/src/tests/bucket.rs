use object_store::ObjectStoreExt;
use object_store::memory::InMemory;

use super::follow::Watching;
use super::*;
use crate::s3::Bucket;
use crate::source::Files;

#[derive(Default)]
struct Objects(Arc<InMemory>);

impl Objects {
    fn put(&self, key: &str, bytes: impl Into<Vec<u8>>) {
        let key = object_store::path::Path::parse(key).unwrap();
        RUNTIME.block_on(self.0.put(&key, bytes.into().into())).unwrap();
    }

    fn table(&self, options: Value) -> Files {
        let bucket = Bucket::new("s3://b/".into(), self.0.clone(), RUNTIME.handle().clone());
        let request = declared(options);
        let options = freshet_core::options::parse(&request.options).unwrap();
        Files::new(Arc::new(move || Ok(Arc::new(bucket.clone()))), options, &request).unwrap()
    }
}

#[test]
fn prefixes_read_as_folders() {
    let objects = Objects::default();
    for key in ["in/a 10%.json", "in/a 9.json", "in/x/b[1].json", "in/_SUCCESS", "inn/c.json"] {
        objects.put(key, "{}");
    }
    let listed = |path| keys(&objects.table(json!({ "path": path })));
    assert_eq!(listed("in"), ["in/a 9.json", "in/a 10%.json", "in/x/b[1].json"]);
    assert_eq!(listed("s3://b/in/*.json"), ["in/a 9.json", "in/a 10%.json"]);
    assert_eq!(listed("/in/x/b[1].json"), ["in/x/b[1].json"]);
    assert_eq!(listed("**/c.json"), ["inn/c.json"]);
    let error = objects.table(json!({"path": "inn/cc.json"})).list().unwrap_err();
    assert_eq!(error.help(), Some("did you mean `c.json`?"));
}

#[test]
fn a_large_object_is_read_in_pieces_and_resumed() {
    let objects = Objects::default();
    objects.put("a.json", lines(0..600_000));
    objects.put("a.parquet", parquet(0..600_000));
    for path in ["a.json", "a.parquet"] {
        let (source, mut progress) = (objects.table(json!({ "path": path })), Progress::default());
        progress.read_some(&source, &source.list().unwrap()[0], 2).unwrap();
        progress.read(&source).unwrap();
        assert!(progress.is(0..600_000), "{path}");
    }
}

#[test]
fn only_the_listed_version_is_read() {
    let objects = Objects::default();
    objects.put("in/a.json", lines(0..2));
    let bounded = objects.table(json!({"path": "in"}));
    let followed = objects.table(json!({"path": "in", "follow": true, "poll_interval": "10ms"}));
    let (stale, watching) = (bounded.list().unwrap().remove(0), Watching::new(&followed));
    objects.put("in/a.json", lines(0..3));

    let mut progress = Progress::default();
    assert!(progress.read_some(&bounded, &stale, 9).unwrap_err().to_string().contains("replaced"));
    progress.read_some(&followed, &stale, 9).unwrap();
    assert_eq!(progress.blocks, 0);
    progress.read_some(&followed, &watching.until("in/a.json", 24), 9).unwrap();
    objects.put("in/a.json", lines(0..4));
    assert_eq!(progress.read(&followed).unwrap(), [0, 1, 2, 3]);
    objects.put("in/a.json", lines(1..9));
    assert!(told(progress.read(&followed).unwrap_err()).contains("--reset"));
}
