//! Follows domains and arrays down to the types that they are made of.

use std::collections::{BTreeSet, HashMap};

use freshet_core::Result;
use itertools::Itertools;
use serde::Deserialize;
use xxhash_rust::xxh3::xxh3_64;

use crate::client::Client;
use crate::sql;
use crate::values::Kind;

const PARTS: &str = "ARRAY[t.typbasetype, t.typelem]
    || ARRAY(SELECT atttypid FROM pg_attribute WHERE attrelid = t.typrelid AND attnum > 0)
    || ARRAY(SELECT rngsubtype FROM pg_range WHERE rngtypid = t.oid)";

#[derive(Deserialize)]
struct Type {
    oid: u32,
    /// Of a domain.
    base: Option<u32>,
    modifier: i32,
    dimensions: i32,
    /// Of an array.
    element: Option<u32>,
    delimiter: char,
    /// An enum's labels, each with its oid, or all of a composite's fields as one.
    words: Vec<String>,
    labels: Vec<String>,
    parts: Vec<u32>,
}

/// Checkpoints hold these as JSON, whose readers may keep only 53 bits.
pub(crate) fn hash(word: &[u8]) -> u64 {
    xxh3_64(word) >> 11
}

pub(super) struct Types(HashMap<u32, Type>);

impl Types {
    pub fn read(client: &mut Client, used: impl Iterator<Item = u32>) -> Result<Self> {
        let all: Vec<Type> = client.records(&format!(
            "WITH RECURSIVE used (oid) AS (
                 SELECT unnest({})
                 UNION SELECT unnest({PARTS}) FROM used JOIN pg_type t USING (oid)
             )
             SELECT oid::int8, nullif(typbasetype, 0)::int8 AS base, typtypmod AS modifier,
                 typndims AS dimensions, typdelim AS delimiter, ({PARTS})::int8[] AS parts,
                 CASE WHEN typoutput = 'array_out'::regproc THEN typelem::int8 END AS element,
                 ARRAY(
                     SELECT e.oid || ' ' || enumlabel FROM pg_enum e WHERE enumtypid = t.oid
                     UNION ALL
                     SELECT string_agg(attnum || ' ' || atttypid, ',' ORDER BY attnum)
                     FROM pg_attribute WHERE attrelid = t.typrelid AND attnum > 0 HAVING count(*) > 0
                 ) AS words,
                 ARRAY(SELECT enumlabel FROM pg_enum WHERE enumtypid = t.oid) AS labels
             FROM used JOIN pg_type t USING (oid)",
            sql::oids(used)
        ))?;
        Ok(Self(all.into_iter().map(|it| (it.oid, it)).collect()))
    }

    /// Postgres doesn't enforce an array's declared `dimensions`, but they say what to expect.
    pub fn kind(&self, oid: u32, modifier: i32, dimensions: i32) -> Kind {
        match self.0.get(&oid) {
            Some(Type { base: Some(base), modifier, dimensions, .. }) => {
                self.kind(*base, *modifier, *dimensions)
            }
            Some(Type { element: Some(element), delimiter, .. }) => {
                match self.kind(*element, modifier, 0) {
                    Kind::List(..) => Kind::Printed,
                    _ if dimensions > 1 => Kind::Printed,
                    item => Kind::List(item.into(), *delimiter),
                }
            }
            _ => Kind::of(oid, modifier),
        }
    }

    pub fn labels(&self, oid: u32) -> Vec<u64> {
        match self.0.get(&oid) {
            Some(Type { base: Some(base), .. }) => self.labels(*base),
            found => found
                .iter()
                .flat_map(|it| &it.labels)
                .map(|it| hash(it.as_bytes()))
                .sorted()
                .collect(),
        }
    }

    /// While all of these remain, every stored value prints as it did.
    pub fn spelling(&self, oid: u32) -> Vec<u64> {
        let (mut seen, mut next, mut words) = (BTreeSet::new(), vec![oid], BTreeSet::new());
        while let Some(oid) = next.pop() {
            if let Some(found) = self.0.get(&oid).filter(|_| seen.insert(oid)) {
                next.extend(&found.parts);
                words.extend(found.words.iter().map(|it| hash(it.as_bytes())));
            }
        }
        words.into_iter().collect()
    }
}
