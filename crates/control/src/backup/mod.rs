//! A backup is a tar file of the data directory as it was at one moment, taken while anything runs.
//!
//! For that moment the lake's catalog is locked, so no commit lands in any process, and no pipeline gets
//! further than the checkpoint whose commit waits. Files are only linked then, and packed afterwards.
//! What is restored is thus what a power cut would have left.

mod folders;

use std::fs::{self, File};
use std::io::{BufWriter, Read};
use std::path::{Path, PathBuf};

use freshet_config::{Config, DatabaseKind};
use freshet_core::{Error, Result};
use freshet_meta::{PipelineRecord, copy_sqlite};
use freshet_state::Checkpoints;
use serde::{Deserialize, Serialize};

use self::folders::{files_in, link, link_whole, sync_all, unless_gone};
use crate::locks::{self, CHANGES, Lock};
use crate::ownership::{ROOT, owner_of};
use crate::{Freshet, Reply};

const FORMAT: u32 = 1;
/// The archive's first entry.
const LABEL: &str = "freshet-backup.json";
const STAGE: &str = ".backup";
const DATABASE: &str = "freshet.db";
const CATALOG: &str = "lake/catalog.db";
/// A pipeline that commits nothing goes on, and may clean a checkpoint away while it is being linked.
const MAX_ATTEMPTS: usize = 100;

/// Of a newer one, only `format` must be readable.
#[derive(Serialize, Deserialize)]
struct Label {
    format: u32,
    /// Iceberg's metadata names files by their absolute paths.
    #[serde(default)]
    data_dir: PathBuf,
    /// How many files follow, so that a file which was cut short between two of them is noticed.
    #[serde(default)]
    files: usize,
    /// The id of the user who had the data directory.
    #[serde(default)]
    owner: Option<u32>,
}

pub(crate) fn write(freshet: &Freshet, file: &Path, reply: &mut dyn Reply) -> Result<()> {
    let (settings, file) = (freshet.config.settings(), freshet.process.working_dir.join(file));
    let (data_dir, named) = (&settings.data_dir, |error: Error| error.context(file.display()));
    if freshet.config.is_cluster() {
        return Err(Error::invalid("a cluster keeps nothing in its data directories")
            .with_help("back up its database, and then its buckets"));
    }
    if !data_dir.is_dir() {
        return Err(Error::invalid(format!(
            "there is no data directory at {}",
            data_dir.display()
        )));
    }
    if file.exists() || file.starts_with(data_dir) {
        return Err(named(Error::invalid("a backup needs a new file, outside the data directory")));
    }
    let is_sqlite = settings.database.kind == DatabaseKind::Sqlite;
    if is_sqlite && locks::has_served(data_dir) && !data_dir.join(DATABASE).exists() {
        return Err(Error::invalid(format!(
            "the server of this data directory keeps no {DATABASE} in it"
        ))
        .with_help("give `backup` the server's settings, as with `--config`"));
    }
    let _alone = Lock::whole(data_dir, STAGE)?;
    let stage = data_dir.join(STAGE);
    fs::remove_dir_all(&stage).or_else(unless_gone)?;
    let packed =
        snapshot(freshet, &stage).and_then(|()| pack(&stage, data_dir, &file).map_err(named));
    fs::remove_dir_all(&stage).or_else(unless_gone)?;
    packed?;
    let outside = [
        ("checkpoint-url", &settings.checkpoint_url),
        ("lake.warehouse", &settings.lake.warehouse),
        ("logs.url", &settings.logs.url),
    ];
    for (key, _) in outside.iter().filter(|it| !Path::new(it.1).starts_with(data_dir)) {
        reply.notice(&format!(
            "what is at `{key}` lies outside the data directory, and is not in the backup"
        ));
    }
    if !is_sqlite {
        reply.notice(
            "the database is in Postgres, and is not in the backup: dump its schema `freshet` now",
        );
    }
    Ok(())
}

fn snapshot(freshet: &Freshet, stage: &Path) -> Result<()> {
    let settings = freshet.config.settings();
    let (data_dir, checkpoints) = (&settings.data_dir, Path::new(&settings.checkpoint_url));
    let _no_changes = Lock::whole(data_dir, CHANGES)?;
    fs::create_dir_all(stage.join("lake"))?;
    if data_dir.join(DATABASE).exists() {
        freshet
            .wait(copy_sqlite(&data_dir.join(DATABASE), &stage.join(DATABASE), async { Ok(()) }))?;
    }
    let pipelines = freshet.all::<PipelineRecord>(&[])?;
    let link_all = async {
        let mut done =
            Vec::from([STAGE, locks::FOLDER, "spill", "build"].map(|it| data_dir.join(it)));
        done.push(crate::cache_dir(settings));
        // Checkpoints come first, so that every file which they name is there by the time of the rest.
        if let Ok(within) = checkpoints.strip_prefix(data_dir) {
            for PipelineRecord { name, .. } in &pipelines {
                let open = |folder: &Path| {
                    freshet
                        .stores
                        .open_own(&folder.to_string_lossy())
                        .map(|it| Checkpoints::new(it.child(name)))
                };
                let shelves = [checkpoints.to_owned(), stage.join(within)]
                    .map(|it| it.join(Checkpoints::SHELVES).join(name));
                save_latest(&open(checkpoints)?, &open(&stage.join(within))?, &shelves).await?;
                done.extend([checkpoints.join(name), shelves[0].clone()]);
            }
        }
        for database in [DATABASE, CATALOG] {
            done.extend(
                ["", "-journal", "-wal", "-shm"].map(|it| data_dir.join(format!("{database}{it}"))),
            );
        }
        // The streams' WAL grows, and a link to it would get ahead of the checkpoints.
        let wal = Path::new(crate::streams::FOLDER).join(freshet_log::WAL_FOLDER);
        if data_dir.join(&wal).is_dir() {
            fs::create_dir_all(stage.join(&wal))?;
            for entry in fs::read_dir(data_dir.join(&wal))? {
                let entry = entry?;
                fs::copy(entry.path(), stage.join(&wal).join(entry.file_name()))
                    .map(drop)
                    .or_else(unless_gone)?;
            }
            done.push(data_dir.join(wal));
        }
        // A file that is deleted meanwhile was no longer needed.
        Ok(link(data_dir, stage, &done, true).map(drop)?)
    };
    freshet.wait(copy_sqlite(&data_dir.join(CATALOG), &stage.join(CATALOG), link_all))
}

/// With its shelves, which the next checkpoint's commits would change.
async fn save_latest(
    from: &Checkpoints,
    to: &Checkpoints,
    [shelves, staged]: &[PathBuf; 2],
) -> Result<()> {
    for _ in 0..MAX_ATTEMPTS {
        let Some(latest) = from.latest().await? else { return Ok(()) };
        // An outbox moves its mark, and deletes what it has sent, between checkpoints too.
        if shelves.is_dir()
            && (!link_whole(shelves, staged)?
                || from.last_sequence().await? != Some(latest.sequence))
        {
            continue;
        }
        match from.save_to(&latest, to).await {
            Err(_) if from.last_sequence().await? != Some(latest.sequence) => to.erase().await?,
            saved => return saved,
        }
    }
    Err(Error::unavailable(format!("{} changes too fast to be copied", from.url())))
}

fn pack(stage: &Path, data_dir: &Path, file: &Path) -> Result<()> {
    let (files, folder) = (files_in(stage)?, file.parent().unwrap_or(file));
    // Only its owner can read it, since it may hold the master key.
    let staged = tempfile::NamedTempFile::new_in(folder)?;
    let mut archive = tar::Builder::new(BufWriter::new(staged.as_file()));
    archive.follow_symlinks(false);
    let label = serde_json::to_vec(&Label {
        format: FORMAT,
        data_dir: data_dir.into(),
        files: files.len(),
        owner: owner_of(data_dir),
    });
    let (label, mut header) = (label.map_err(Error::internal)?, tar::Header::new_gnu());
    header.set_mode(0o600);
    header.set_size(label.len() as u64);
    archive.append_data(&mut header, LABEL, label.as_slice())?;
    for path in &files {
        let name = path.strip_prefix(stage).map_err(Error::internal)?;
        if !path.symlink_metadata()?.is_file() {
            archive.append_path_with_name(path, name)?;
            continue;
        }
        // An input file may be growing.
        let (content, mut header) = (File::open(path)?, tar::Header::new_gnu());
        header.set_metadata(&content.metadata()?);
        let size = header.size()?;
        archive.append_data(&mut header, name, content.take(size))?;
    }
    archive.into_inner()?.into_inner().map_err(|it| it.into_error())?.sync_all()?;
    staged.persist_noclobber(file).map_err(|it| it.error)?;
    Ok(File::open(folder)?.sync_all()?)
}

/// Makes the data directory of `config`, which must be missing or empty, from a backup. Gives the id of
/// the user whom it is for: its owner or, if it was missing or root's, that of the one that was backed up.
pub fn restore(config: &Config, file: &Path) -> Result<Option<u32>> {
    let data_dir = &config.settings().data_dir;
    let owner = owner_of(data_dir).filter(|it| *it != ROOT);
    if fs::read_dir(data_dir).is_ok_and(|mut it| it.next().is_some()) {
        return Err(Error::invalid(format!("{} is not empty", data_dir.display()))
            .with_help("move it away first"));
    }
    let archive = File::open(file).map_err(|it| Error::invalid(it).context(file.display()))?;
    freshet_store::create_dir_all(data_dir)?;
    // The data directory may be a volume's top, which can't be replaced.
    let stage = tempfile::Builder::new().prefix(".restore").tempdir_in(data_dir)?;
    let label = unpack(archive, stage.path(), data_dir).map_err(|it| it.context(file.display()))?;
    for entry in fs::read_dir(stage.path())? {
        let name = entry?.file_name();
        fs::rename(stage.path().join(&name), data_dir.join(name))?;
    }
    File::open(data_dir)?.sync_all()?;
    Ok(owner.or(label.owner))
}

fn unpack(archive: File, stage: &Path, data_dir: &Path) -> Result<Label> {
    let mut archive = tar::Archive::new(std::io::BufReader::new(archive));
    let mut entries = archive.entries()?;
    let label = entries.next().and_then(|it| serde_json::from_reader::<_, Label>(it.ok()?).ok());
    let label = label.ok_or_else(|| Error::invalid("it is not a backup of Freshet"))?;
    if label.format > FORMAT {
        return Err(Error::failed("it was written by a newer version of Freshet"));
    }
    if label.data_dir != data_dir {
        return Err(Error::invalid(format!(
            "it is a backup of {}, and its tables name their files by that path",
            label.data_dir.display()
        ))
        .with_help("restore it there; that path may be a link to another place"));
    }
    let damaged =
        |cause: &dyn std::fmt::Display| Error::data(format!("it is damaged or cut short: {cause}"));
    for entry in entries {
        entry.and_then(|mut it| it.unpack_in(stage)).map_err(|it| damaged(&it))?;
    }
    let files = files_in(stage)?.len();
    if files != label.files {
        return Err(damaged(&format!("it has {files} of {} files", label.files)));
    }
    sync_all(stage)?;
    Ok(label)
}
