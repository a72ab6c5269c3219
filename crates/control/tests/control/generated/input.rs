//! The tables, and the changes that a case makes to them.
//!
//! Values are few, so that rows match, tie and repeat. Time moves on from piece to piece, in all
//! tables together, and a row is never further behind than the watermark allows.

use std::fmt;

use freshet_core::time::{Micros, display};

use super::dice::Dice;

pub const SECOND: Micros = 1_000_000;
const DELAY_SECONDS: i64 = 3;

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Appended,
    Keyed,
    Keyless,
}

pub const TABLES: [(&str, Kind); 6] = [
    ("a", Kind::Appended),
    ("b", Kind::Appended),
    ("keyed_a", Kind::Keyed),
    ("keyed_b", Kind::Keyed),
    ("keyless_a", Kind::Keyless),
    ("keyless_b", Kind::Keyless),
];

pub fn declaration(name: &str, kind: Kind) -> String {
    let more = match kind {
        Kind::Appended => format!(", WATERMARK FOR ts AS ts - INTERVAL '{DELAY_SECONDS} seconds'"),
        Kind::Keyed => ", PRIMARY KEY (id)".to_owned(),
        Kind::Keyless => String::new(),
    };
    format!("CREATE TABLE {name} (id BIGINT, k BIGINT, v BIGINT, s VARCHAR, ts TIMESTAMP{more})")
}

#[derive(Clone)]
pub struct Row {
    pub id: i64,
    pub k: Option<i64>,
    pub v: Option<i64>,
    pub s: Option<&'static str>,
    pub ts: Option<Micros>,
}

/// A record of a table's log.
#[derive(Clone)]
pub struct Image {
    /// The pieces of a case arrive one after the other.
    pub piece: usize,
    pub is_deleted: bool,
    pub row: Row,
}

/// A log of about `length` images, in so many pieces.
pub fn log(dice: &Dice, kind: Kind, length: usize, pieces: usize) -> Vec<Image> {
    let (nulls, skew) = (dice.pick(&[0, 10, 10, 40]), dice.pick(&[0, 0, 50, 90]));
    let (keys, values) = (dice.pick(&[2, 4, 2 + length as i64 / 3]), dice.pick(&[2, 6, 20]));
    let length = if dice.chance(4) { dice.below(2) } else { length / 2 + dice.below(length / 2) };
    let deletes = if kind == Kind::Appended { 0 } else { dice.pick(&[15, 30, 55]) };
    // A second is cut in two by each piece's end, so that a row can come right at the watermark.
    let half = |_| match dice.below(8 * pieces) {
        half if dice.chance(40) => half / 8 * 8 + dice.pick(&[0, 7]),
        half => half,
    };
    let mut halves: Vec<_> = (0..length).map(half).collect();
    halves.sort_unstable();
    let (mut images, mut present) = (Vec::new(), Vec::<Row>::new());
    for (nth, half) in halves.into_iter().enumerate() {
        let second = half.div_ceil(2);
        let mut add = |is_deleted, row| images.push(Image { piece: half / 8, is_deleted, row });
        // Times straddle 1970, and fall on a window's edge or right beside it.
        let behind = dice.pick(&[0, 0, 1, 2, DELAY_SECONDS, DELAY_SECONDS]) * SECOND;
        let beside = if behind > 0 && dice.chance(15) { dice.pick(&[1, SECOND - 1]) } else { 0 };
        let ts = (second as i64 - 6) * SECOND - behind + beside;
        let mut row = Row {
            id: nth as i64,
            k: (!dice.chance(nulls))
                .then(|| if dice.chance(skew) { 1 } else { dice.within(0..=keys) }),
            v: (!dice.chance(nulls)).then(|| dice.within(-2..=values)),
            s: (!dice.chance(nulls)).then(|| dice.pick(&["", "a", "a", "b", "çé, and then some"])),
            ts: (kind == Kind::Appended || !dice.chance(nulls)).then_some(ts),
        };
        if !present.is_empty() && dice.chance(deletes) {
            let old = present.swap_remove(dice.below(present.len()));
            let is_update = dice.chance(50);
            // With a key, the new row is enough to replace the old.
            if !is_update || kind == Kind::Keyless || dice.chance(50) {
                add(true, old.clone());
            }
            if !is_update {
                continue;
            }
            row = dice.pick(&[Row { id: old.id, ..row }, Row { v: row.v, ..old.clone() }, old]);
        } else if let Some(last) = present.last().filter(|_| kind != Kind::Keyed && dice.chance(20))
        {
            let is_in_time = last.ts >= Some((second as i64 - 6 - DELAY_SECONDS) * SECOND);
            row = Row { ts: if is_in_time { last.ts } else { row.ts }, ..last.clone() };
        }
        present.push(row.clone());
        add(false, row);
    }
    images
}

impl fmt::Display for Image {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Row { id, k, v, s, ts } = &self.row;
        let [k, v] = [k, v].map(|it| it.map_or("NULL".into(), |it| it.to_string()));
        let [s, ts] = [s.map(String::from), ts.map(display)]
            .map(|it| it.map_or("NULL".into(), |it| format!("'{it}'")));
        write!(f, "{} ({id}, {k}, {v}, {s}, {ts})", if self.is_deleted { '-' } else { '+' })
    }
}
