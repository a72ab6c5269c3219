//! A bag is a value that holds items, each with a weight: how many copies came or, if negative,
//! went. Two bags put end to end are their sum, so a bag is changed without being read.

use hashbrown::HashMap;

use crate::varint;

/// The items of a bag, in the order in which they came.
#[derive(Clone)]
pub struct Items<'a>(pub &'a [u8]);

impl<'a> Iterator for Items<'a> {
    type Item = (&'a [u8], i64);

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        if self.0.is_empty() {
            return None;
        }
        let weight = varint::unzigzag(varint::take(&mut self.0));
        let len = varint::take(&mut self.0) as usize;
        Some((varint::take_bytes(&mut self.0, len), weight))
    }
}

#[inline]
pub fn push(bag: &mut Vec<u8>, item: &[u8], weight: i64) {
    varint::push(bag, varint::zigzag(weight));
    varint::push(bag, item.len() as u64);
    bag.extend_from_slice(item);
}

/// The bytes that [`push`] adds.
#[inline]
pub(crate) fn size_of(item: &[u8], weight: i64) -> usize {
    varint::len(varint::zigzag(weight)) + varint::len(item.len() as u64) + item.len()
}

/// Cancels what went against what came, in `bytes[start..]`. What went and never came is kept only
/// if the bag is not `is_whole`; in a whole one it had expired. False if nothing went.
pub(crate) fn cancel(bytes: &mut Vec<u8>, start: usize, is_whole: bool) -> bool {
    let items = Items(&bytes[start..]);
    let mut gone = HashMap::<&[u8], i64>::new();
    for (item, weight) in items.clone().filter(|(_, weight)| *weight < 0) {
        *gone.entry(item).or_default() -= weight;
    }
    if gone.is_empty() {
        return false;
    }
    let mut kept = Vec::with_capacity(bytes.len());
    kept.extend_from_slice(&bytes[..start]);
    for (item, mut weight) in items.filter(|(_, weight)| *weight > 0) {
        if let Some(owed) = gone.get_mut(item) {
            let paid = weight.min(*owed);
            (weight, *owed) = (weight - paid, *owed - paid);
        }
        if weight > 0 {
            push(&mut kept, item, weight);
        }
    }
    for (item, owed) in gone.into_iter().filter(|(_, owed)| !is_whole && *owed > 0) {
        push(&mut kept, item, -owed);
    }
    *bytes = kept;
    true
}
