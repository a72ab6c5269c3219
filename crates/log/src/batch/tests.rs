use super::*;

fn batch() -> Batch {
    let mut builder = BatchBuilder::default();
    builder
        .push(1_000, Some(b"k"), Some(&[7; 300]), &[("trace", Some(b"1")), ("none", None)])
        .unwrap();
    builder.push(5, None, None, &[]).unwrap();
    builder.push(MAX_TIMESTAMP, Some(b""), Some(b""), &[]).unwrap();
    builder.finish().remove(0)
}

fn with(change: impl FnOnce(&mut Vec<u8>)) -> Result<Batch, Flaw> {
    let mut bytes = batch().bytes.to_vec();
    change(&mut bytes);
    Batch::parse(seal(bytes, 3))
}

#[test]
fn records_come_back_as_they_were_pushed() {
    let batch = Batch::parse(batch().bytes).unwrap();
    let records = batch.records().unwrap();
    let all: Vec<_> = records.iter().map(Result::unwrap).collect();
    assert_eq!(batch.times, (5, MAX_TIMESTAMP));
    assert_eq!(Vec::from_iter(all[0].headers()), [("trace", Some(&b"1"[..])), ("none", None)]);
    assert_eq!((all[1].offset, all[1].timestamp, all[1].key, all[1].value), (1, 5, None, None));
    assert_eq!((all[2].key, all[2].value), (Some(&[][..]), Some(&[][..])));
}

#[test]
fn each_flaw_is_named() {
    let mut flipped = batch().bytes.to_vec();
    flipped[100] ^= 1;
    assert_eq!(Batch::parse(flipped.into()).unwrap_err(), Flaw::Checksum);
    assert_eq!(with(|it| it[at::MAGIC] = 1).unwrap_err(), Flaw::OldFormat);
    assert_eq!(with(|it| it[at::ATTRIBUTES + 1] = 0x10).unwrap_err(), Flaw::Transactional);
    assert_eq!(with(|it| it[at::ATTRIBUTES + 1] = 7).unwrap_err(), Flaw::Codec);
    assert_eq!(with(|it| it[at::LAST_DELTA] = 0x7f).unwrap_err(), Flaw::Malformed);
    assert_eq!(with(|it| it[at::BASE_TIME] = 1).unwrap_err(), Flaw::Timestamp);
    assert_eq!(with(|it| _ = it.pop()).unwrap_err(), Flaw::Malformed);
}

#[test]
fn a_bomb_is_refused() {
    let bomb = with(|it| {
        it.truncate(at::RECORDS);
        it.extend(zstd::encode_all(std::io::Read::take(std::io::repeat(0), 1 << 30), 1).unwrap());
        it[at::ATTRIBUTES + 1] = 4;
    });
    assert_eq!(bomb.unwrap_err(), Flaw::TooLarge);
}

#[test]
fn retained_records_keep_their_offsets() {
    let kept = batch().retain(|it| it.offset == 1).unwrap().unwrap();
    let offsets = Vec::from_iter(kept.records().unwrap().iter().map(|it| it.unwrap().offset));
    assert_eq!((offsets, kept.count(), kept.end()), (vec![1], 1, 3));
    assert!(batch().retain(|_| false).unwrap().is_none());
}
