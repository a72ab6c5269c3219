//! A power loss must catch each missing sync, and the real store must miss none.

use std::io;
use std::path::Path;
use std::sync::Arc;

use freshet_core::connector::Surroundings;
use freshet_core::{ErrorKind, Secrets};
use freshet_faults::{Fault, Faults};
use freshet_store::{Disk, Stores};
use object_store::ObjectStoreExt;

fn stores(folder: &Path) -> Stores {
    let (working_dir, runtime) = (folder.into(), tokio::runtime::Handle::current());
    Stores::new(Surroundings::new(working_dir, Secrets::new(|_| None), runtime), vec![])
}

/// Leaves out the sync of each path that has this text in its last part.
#[derive(Debug)]
struct Forgetful(Faults, &'static str);

impl Forgetful {
    fn forgets(&self, path: &Path) -> bool {
        path.file_name().is_some_and(|name| name.to_string_lossy().contains(self.1))
    }
}

impl Disk for Forgetful {
    fn create_dir(&self, path: &Path) -> io::Result<()> {
        self.0.create_dir(path)
    }

    fn write(&self, path: &Path, offset: u64, bytes: &[u8]) -> io::Result<()> {
        self.0.write(path, offset, bytes)
    }

    fn sync_file(&self, path: &Path) -> io::Result<()> {
        if self.forgets(path) { Ok(()) } else { self.0.sync_file(path) }
    }

    fn sync_dir(&self, path: &Path) -> io::Result<()> {
        if self.forgets(path) { Ok(()) } else { self.0.sync_dir(path) }
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        self.0.rename(from, to)
    }

    fn link(&self, from: &Path, to: &Path) -> io::Result<()> {
        self.0.link(from, to)
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        self.0.remove(path)
    }
}

#[tokio::test]
async fn each_missing_sync_loses_the_write() {
    for (forgotten, left) in
        [("nothing", Some("data")), ("staged", Some("")), ("inner", None), ("outer", None)]
    {
        let (folder, faults) = (tempfile::tempdir().unwrap(), Faults::new(None));
        let disk = Arc::new(Forgetful(faults.clone(), forgotten));
        let store = stores(folder.path()).with_disk(disk).open("outer/inner").unwrap();
        store.put("put", "data".into()).await.unwrap();
        store.create("created", "data".into()).await.unwrap();
        let mut upload = store.objects().put_multipart(&store.path("uploaded")).await.unwrap();
        upload.put_part("data".into()).await.unwrap();
        upload.complete().await.unwrap();
        faults.power_off();
        for name in ["put", "created", "uploaded"] {
            let found = std::fs::read_to_string(folder.path().join("outer/inner").join(name));
            assert_eq!(found.ok().as_deref(), left, "{name}, without a sync of {forgotten}");
        }
        assert_eq!(store.put("late", "".into()).await.unwrap_err().kind(), ErrorKind::Failed);
    }
}

#[test]
fn unsynced_overwrites_and_removals_are_undone() {
    let (folder, faults) = (tempfile::tempdir().unwrap(), Faults::new(None));
    let paths = ["written", "removed", "renamed", "replaced"].map(|it| folder.path().join(it));
    paths.iter().for_each(|path| std::fs::write(path, path.to_str().unwrap()).unwrap());
    faults.write(&paths[0], 1, &[0; 500]).unwrap();
    faults.remove(&paths[1]).unwrap();
    faults.rename(&paths[2], &paths[3]).unwrap();
    faults.power_off();
    for path in paths {
        assert_eq!(std::fs::read_to_string(&path).unwrap(), path.to_str().unwrap());
    }
}

#[tokio::test]
async fn a_create_that_returned_is_durable_whatever_struck_it() {
    let run = async |plan| {
        let (folder, faults) = (tempfile::tempdir().unwrap(), Faults::new(plan));
        let store = faults.stores(stores(folder.path())).open("a/b").unwrap();
        let created = store.create("x", "data".into()).await;
        faults.power_off();
        let found = std::fs::read(folder.path().join("a/b/x")).ok();
        match created {
            Ok(created) => assert!(created && found.is_some(), "{plan:?}"),
            Err(_) => assert!(matches!(plan, Some((_, Fault::Outage | Fault::PowerLoss)))),
        }
        assert!(found.is_none_or(|bytes| bytes == b"data"), "{plan:?}");
        assert_eq!(faults.struck(), plan.is_some());
        faults.steps()
    };
    let plans = (0..run(None).await).flat_map(|step| Fault::ALL.map(|fault| Some((step, fault))));
    futures::future::join_all(plans.map(&run)).await;
}
