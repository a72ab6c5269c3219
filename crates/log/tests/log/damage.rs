use std::path::Path;

use freshet_core::ErrorKind;
use serde_json::json;

use crate::bench::{Bench, files};

/// Changes the last file whose path has `part` in it.
fn change(folder: &Path, part: &str, change: impl FnOnce(&mut Vec<u8>)) {
    let file = files(folder, part).pop().unwrap();
    let mut bytes = std::fs::read(&file).unwrap();
    change(&mut bytes);
    std::fs::write(file, bytes).unwrap();
}

fn with_three_in_the_wal() -> Bench {
    let bench = Bench::new(json!({}));
    bench.pass(0);
    bench.fill(3);
    bench
}

#[test]
fn a_torn_tail_is_cut_off_for_good() {
    let bench = with_three_in_the_wal();
    type Tear = fn(&mut Vec<u8>);
    let tears: [(Tear, i64); 4] = [
        (|it| it.truncate(it.len() - 1), 2),
        (|it| it.truncate(10), 0),
        (|it| it.iter_mut().rev().take(600).skip(100).for_each(|it| *it = 0), 2),
        (|it| it.extend([7; 5000]), 3),
    ];
    for (tear, kept) in tears {
        let bench = bench.crashed(|it| change(it, "wal/", tear)).unwrap();
        bench.fill(1);
        assert_eq!(bench.crashed(|_| {}).unwrap().offsets(), Vec::from_iter(0..=kept));
    }
}

#[test]
fn damage_before_the_wals_end_is_no_tear() {
    let bench = with_three_in_the_wal();
    for at in [0, 9, 500, 1800] {
        let error = bench.crashed(|it| change(it, "wal/", |it| it[at] ^= 1)).err().unwrap();
        assert!(
            error.to_string().contains("wal/") && error.to_string().contains("damaged at byte"),
            "{error}"
        );
    }
}

#[test]
fn a_damaged_segment_is_named_and_can_be_passed() {
    let bench = Bench::new(json!({}));
    bench.fill(200);
    bench.pass(0);
    let harms: [fn(&mut Vec<u8>); 2] = [|it| it[100_000] ^= 1, |it| it[90_000..110_000].fill(0xff)];
    for harm in harms {
        let bench = bench.crashed(|it| change(it, ".log", harm)).unwrap();
        let error = bench.read_from(0, None).unwrap_err();
        assert!(
            error.kind() == ErrorKind::Data
                && error.to_string().contains(".log is damaged at byte"),
            "{error}"
        );
        assert!(error.help().unwrap().contains("offset 118"), "{:?}", error.help());
        assert_eq!(bench.read_from(0, Some(118)).unwrap().len(), 82);
    }
    let short = bench.crashed(|it| change(it, ".log", |it| it.truncate(150_000))).unwrap();
    assert!(short.read_from(0, None).unwrap_err().to_string().contains("cut short"));
}

#[test]
fn a_damaged_index_is_made_again() {
    let bench = Bench::new(json!({}));
    bench.fill(200);
    bench.pass(0);
    assert_eq!(
        bench.crashed(|it| change(it, ".index", |it| it[40] ^= 1)).unwrap().offsets(),
        bench.offsets()
    );
}

#[test]
fn a_state_that_is_damaged_missing_or_newer_is_refused() {
    let bench = Bench::new(json!({}));
    bench.fill(1);
    bench.pass(0);
    let refusal = |harm: &dyn Fn(&Path)| bench.crashed(harm).err().unwrap().to_string();
    assert!(refusal(&|it| change(it, "state", |it| it[60] ^= 1)).contains("damaged"));
    assert!(refusal(&|it| change(it, "state", |it| it[16] = b'2')).contains("newer version"));
    assert!(refusal(&|it| std::fs::remove_file(it.join("log/state")).unwrap()).contains("missing"));
}

#[test]
fn a_missing_open_segment_takes_no_later_record_with_it() {
    let bench = Bench::new(json!({}));
    bench.fill(2);
    bench.pass(0);
    let gone = |folder: &Path| {
        files(folder, "/0-").iter().for_each(|it| std::fs::remove_file(it).unwrap())
    };
    let bench = bench.crashed(gone).unwrap();
    bench.write(&[("new", Some("1"))]);
    bench.pass(0);
    assert!(bench.read_from(0, None).unwrap_err().to_string().contains("missing"));
    assert_eq!(bench.read_from(0, Some(2)).unwrap(), [(2, "new".into(), Some("1".into()))]);
}
