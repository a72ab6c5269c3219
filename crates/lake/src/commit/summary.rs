//! The counts in a snapshot's summary: what it added, what it removed, and the table's totals.

use std::collections::HashMap;

use iceberg::spec::{DataContentType, DataFile, Operation, Summary};

/// The keys for what was added, what was removed, and the total, in the order of [`Counts`].
const KEYS: [[&str; 3]; 6] = [
    ["added-data-files", "deleted-data-files", "total-data-files"],
    ["added-records", "deleted-records", "total-records"],
    ["added-files-size", "removed-files-size", "total-files-size"],
    ["added-delete-files", "removed-delete-files", "total-delete-files"],
    ["added-position-deletes", "removed-position-deletes", "total-position-deletes"],
    ["added-equality-deletes", "removed-equality-deletes", "total-equality-deletes"],
];

#[derive(Default, PartialEq)]
pub(super) struct Counts([u64; 6]);

impl Counts {
    pub fn add(&mut self, file: &DataFile) {
        let rows = file.record_count();
        // A deletion vector is a part of a file.
        let part = file.content_size_in_bytes().and_then(|size| size.try_into().ok());
        let bytes = part.unwrap_or(file.file_size_in_bytes());
        let counts = match file.content_type() {
            DataContentType::Data => [1, rows, bytes, 0, 0, 0],
            DataContentType::PositionDeletes => [0, 0, bytes, 1, rows, 0],
            DataContentType::EqualityDeletes => [0, 0, bytes, 1, 0, rows],
        };
        self.0.iter_mut().zip(counts).for_each(|(sum, count)| *sum = sum.saturating_add(count));
    }
}

/// A total that the parent doesn't have is left out, since it can't be known.
pub(super) fn summarize(
    parent: Option<&Summary>,
    added: &Counts,
    removed: &Counts,
    mut properties: HashMap<String, String>,
) -> Summary {
    for (index, [added_key, removed_key, total_key]) in KEYS.into_iter().enumerate() {
        let (added, removed) = (added.0[index], removed.0[index]);
        let before: Option<u64> = match parent {
            Some(parent) => {
                parent.additional_properties.get(total_key).and_then(|it| it.parse().ok())
            }
            None => Some(0),
        };
        let total = before.and_then(|before| before.checked_add(added)?.checked_sub(removed));
        let changes =
            [(added_key, added), (removed_key, removed)].into_iter().filter(|it| it.1 > 0);
        let counts = changes.chain(total.map(|total| (total_key, total)));
        properties.extend(counts.map(|(key, count)| (key.into(), count.to_string())));
    }
    let [data_files, _, _, delete_files, ..] = added.0;
    let operation = match (data_files > 0, delete_files > 0 || *removed != Counts::default()) {
        (_, false) => Operation::Append,
        (true, true) => Operation::Overwrite,
        (false, true) => Operation::Delete,
    };
    Summary { operation, additional_properties: properties }
}
