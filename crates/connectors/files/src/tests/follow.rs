use std::os::unix::fs::symlink;
use std::sync::mpsc::{Receiver, RecvTimeoutError, channel};
use std::time::{Duration, SystemTime};

use super::*;
use crate::follow::PATIENCE;

const DEADLINE: Duration = Duration::from_secs(20);

pub struct Watching {
    news: Receiver<Result<Partition>>,
    guard: Box<dyn Send>,
}

impl Watching {
    pub fn new(source: &dyn Source) -> Self {
        let (sender, news) = channel();
        let tell = Box::new(move |it| drop(sender.send(it)));
        Self { news, guard: source.watch(&source.list().unwrap(), tell).unwrap() }
    }

    pub fn until(&self, key: &str, bytes: u64) -> Partition {
        let mut news = std::iter::repeat_with(|| self.news.recv_timeout(DEADLINE).expect(key));
        news.find_map(|it| Some(it.unwrap()).filter(|it| (&*it.key, it.bytes) == (key, bytes)))
            .unwrap()
    }
}

/// With scans too rare to help, so that only notifications can pass a test.
fn followed(folder: &Folder, path: &str, format: &str) -> Arc<dyn Source> {
    folder.table(json!({"path": path, "format": format, "follow": true, "poll_interval": "1h"}))
}

#[test]
fn folders_are_followed_as_they_come_and_go() {
    let folder = Folder::with(&[("elsewhere/target", "")]);
    let watching = Watching::new(&*followed(&folder, "not/yet", "json"));
    for _ in 0..20 {
        folder.write("not/yet/a/b/1.json", "1");
        watching.until("not/yet/a/b/1.json", 1);
        folder.append("not/yet/a/b/1.json", "2");
        watching.until("not/yet/a/b/1.json", 2);
        fs::rename(folder.path("not/yet/a"), folder.path("not/yet/c")).unwrap();
        folder.append("not/yet/c/b/1.json", "3");
        watching.until("not/yet/c/b/1.json", 3);
        fs::remove_dir_all(folder.path("not")).unwrap();
    }
    folder.write("not/yet/2.json", "");
    symlink(folder.path("elsewhere/target"), folder.path("not/yet/link.json")).unwrap();
    watching.until("not/yet/link.json", 0);
    folder.append("elsewhere/target", "1");
    watching.until("not/yet/link.json", 1);
}

#[test]
fn only_news_of_the_table_is_told_and_only_until_the_guard_is_dropped() {
    let folder = Folder::with(&[("old.json", &lines(0..1))]);
    let source = followed(&folder, ".", "json");
    let Watching { news, guard } = Watching::new(&*source);
    Progress::default().read(&*source).unwrap();
    for name in [".freshet/state.json", "a.json.tmp", "notes.md"] {
        folder.write(name, "{}");
    }
    fs::rename(folder.path("a.json.tmp"), folder.path("a.json")).unwrap();
    assert_eq!(&*news.recv_timeout(DEADLINE).unwrap().unwrap().key, "a.json");
    drop(guard);
    assert_eq!(news.recv_timeout(DEADLINE).unwrap_err(), RecvTimeoutError::Disconnected);
}

#[test]
fn an_unfinished_line_waits_until_it_ends_or_the_table_is_bounded() {
    let folder = Folder::with(&[("a.csv", "n\n1\n2")]);
    let source = followed(&folder, "a.csv", "csv");
    let (watching, mut progress) = (Watching::new(&*source), Progress::default());
    assert_eq!(progress.read(&*source).unwrap(), [1]);
    folder.append("a.csv", "3\n4");
    progress.read_some(&*source, &watching.until("a.csv", 8), 9).unwrap();
    assert_eq!(progress.numbers, [1, 23]);
    assert_eq!(progress.read(&*folder.table(json!({"path": "a.csv"}))).unwrap(), [1, 23, 4]);
}

#[test]
fn a_half_written_file_waits_but_not_for_ever() {
    for (name, format, bytes) in
        [("a.gz", "json", gzip(&lines(0..999))), ("a.parquet", "parquet", parquet(0..999))]
    {
        let (head, rest) = bytes.split_at(bytes.len() / 2);
        let folder = Folder::with(&[]);
        folder.write(name, head);
        let (source, mut progress) = (followed(&folder, name, format), Progress::default());
        progress.read(&*source).unwrap();
        folder.append(name, rest);
        progress.read(&*source).unwrap();
        assert!(progress.is(0..999), "{name}");

        folder.write(name, head);
        let nearly_stale = SystemTime::now() - PATIENCE + Duration::from_millis(500);
        fs::File::open(folder.path(name)).unwrap().set_modified(nearly_stale).unwrap();
        let watching = Watching::new(&*source);
        let read = Progress::default().read(&*source).err();
        let error =
            read.unwrap_or_else(|| watching.news.recv_timeout(DEADLINE).unwrap().unwrap_err());
        assert!(error.kind() == ErrorKind::Data && error.to_string().starts_with(name), "{error}");
        assert!(Progress::default().read(&*source).is_err());
    }
}

#[test]
fn a_failed_listing_ends_the_watch() {
    use std::os::unix::ffi::OsStrExt;

    let folder = Folder::with(&[]);
    let watching = Watching::new(&*followed(&folder, ".", "json"));
    fs::write(folder.path("").join(std::ffi::OsStr::from_bytes(b"\xff.json")), "").unwrap();
    let error = watching.news.recv_timeout(DEADLINE).unwrap().unwrap_err();
    assert!(error.to_string().contains("not UTF-8"));
    assert_eq!(watching.news.recv_timeout(DEADLINE).unwrap_err(), RecvTimeoutError::Disconnected);
}
