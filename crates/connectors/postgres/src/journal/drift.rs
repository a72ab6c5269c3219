//! Judges what lies between two surveys of a table. Whatever may have changed rows without sending
//! them, or leaves doubt about which column is which, takes a new copy.

use super::facts::{Column, Facts};
use crate::catalog::Partition;

/// Why the table must be copied anew, if it must. `is_empty` says whether a partition has no rows.
pub(super) fn needs_copy(
    old: &Facts,
    new: &Facts,
    is_empty: impl Fn(&Partition) -> bool,
) -> Option<String> {
    let key = |it: &Facts| Vec::from_iter(it.key.iter().map(|at| it.columns[it.taken[*at]].number));
    let cause = if old.oid != new.oid {
        "another table has taken its name"
    } else if old.entry != new.entry {
        "it was published anew"
    } else if key(old) != key(new) {
        "its key has changed"
    } else if !new.is_listed && old.filenode != new.filenode {
        "it was rewritten, and may have been unlogged meanwhile"
    } else {
        let is_rewritten = old.filenode != new.filenode;
        let mut columns = new.taken().filter_map(|column| {
            Some(format!("the column `{}` {}", column.name, of_column(old, column, is_rewritten)?))
        });
        return columns.next().or_else(|| of_partitions(old, new, is_empty));
    };
    Some(cause.to_owned())
}

/// A rewrite alone is a `TRUNCATE`, which is sent, or a `VACUUM FULL`, which changes no value.
fn of_column(table: &Facts, new: &Column, is_rewritten: bool) -> Option<&'static str> {
    let namesake = table.columns.iter().find(|it| it.name == new.name);
    if namesake.is_some_and(|it| it.number != new.number) {
        return Some("has taken the name of another");
    }
    let Some(old) = table.taken().find(|it| it.number == new.number) else {
        let is_old = table.columns.iter().any(|it| it.number >= new.number);
        return (is_old || new.fills_old_rows || is_rewritten).then_some("was added with values");
    };
    if old.kind != new.kind {
        Some("has another type")
    } else if old.version != new.version && is_rewritten {
        Some("was rewritten")
    } else if old.type_oid != new.type_oid && old.kind != crate::values::Kind::Text {
        Some("is printed in another way")
    } else if !old.spelling.iter().all(|it| new.spelling.contains(it)) {
        Some("is of a type that was altered")
    } else {
        None
    }
}

/// Whether a new partition has been one of `table` since it was created.
pub(super) fn was_always_sent(table: &Facts, new: &Partition) -> bool {
    let above = new.links.get(1..).unwrap_or_default();
    new.is_born_attached
        && (above.is_empty() || table.partitions.iter().any(|it| it.links.ends_with(above)))
}

/// Nothing that is done to one partition is sent, not even a `TRUNCATE`.
fn of_partitions(
    old: &Facts,
    new: &Facts,
    is_empty: impl Fn(&Partition) -> bool,
) -> Option<String> {
    let same = |all: &'_ [Partition], one: &Partition| {
        let found = all.iter().find(|it| (it.oid, &it.links) == (one.oid, &one.links));
        found.map(|it| it.filenode)
    };
    let gone = old.partitions.iter().filter_map(|it| match same(&new.partitions, it) {
        None => Some((it, "was detached or dropped")),
        Some(filenode) => (filenode != it.filenode).then_some((it, "was truncated or rewritten")),
    });
    let added = new.partitions.iter().filter(|it| same(&old.partitions, it).is_none());
    let attached = added.filter_map(|it| match it.filenode == it.oid {
        true if was_always_sent(old, it) || is_empty(it) => None,
        true => Some((it, "was attached with rows")),
        false => Some((it, "was truncated or rewritten")),
    });
    gone.chain(attached).next().map(|(it, what)| format!("the partition {} {what}", it.name))
}

#[cfg(test)]
mod tests {
    use freshet_core::database::TableId;

    use super::*;
    use crate::values::Kind;

    fn column(number: i16, name: &str) -> Column {
        Column {
            number,
            name: name.into(),
            type_oid: 23,
            modifier: -1,
            kind: Kind::Int,
            version: 1,
            identifies: number == 1,
            fills_old_rows: false,
            spelling: vec![7],
            labels: Vec::new(),
        }
    }

    fn after(migration: impl FnOnce(&mut Facts)) -> Option<String> {
        let old = Facts {
            oid: 1,
            id: TableId { schema: "public".into(), name: "t".into() },
            filenode: 1,
            partitions: Vec::new(),
            columns: vec![column(1, "id"), column(2, "a")],
            taken: vec![0, 1],
            key: vec![0],
            entry: Some(1),
            is_listed: true,
            filter: None,
        };
        let mut new = old.clone();
        migration(&mut new);
        new.taken = (0..new.columns.len()).collect();
        needs_copy(&old, &new, |_| true)
    }

    #[test]
    fn only_what_may_have_changed_rows_takes_a_copy() {
        assert_eq!(after(|it| it.columns.push(column(3, "b"))), None);
        assert_eq!(after(|it| it.columns.truncate(1)), None);
        assert_eq!(after(|it| it.columns[1] = Column { version: 2, ..column(2, "b") }), None);
        assert_eq!(after(|it| it.columns[1].spelling.push(8)), None);
        assert_eq!(after(|it| it.filenode = 2), None);
        let with_default = Column { fills_old_rows: true, ..column(3, "b") };
        assert!(after(|it| it.columns.push(with_default)).is_some());
        assert!(after(|it| it.columns[1].number = 3).is_some());
        assert!(after(|it| (it.filenode, it.columns[1].version) = (2, 2)).is_some());
        assert!(after(|it| it.columns[1].spelling = vec![8]).is_some());
        assert!(after(|it| it.key.clear()).is_some());
    }
}
