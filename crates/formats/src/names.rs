//! The one rule by which a name in a file finds its column: exactly, else ignoring case.

/// A name as it is compared when case doesn't count.
pub fn fold(name: &str) -> String {
    name.to_lowercase()
}

/// For each of `columns`, its place among `found`. No place is given twice, and exact matches
/// choose first.
pub fn locate<'a>(
    columns: impl Iterator<Item = &'a str> + Clone,
    found: &[impl AsRef<str>],
) -> Vec<Option<usize>> {
    let backwards = || found.iter().map(AsRef::as_ref).enumerate().rev();
    let exact: hashbrown::HashMap<_, _> = backwards().map(|(at, name)| (name, at)).collect();
    let mut places: Vec<_> = columns.clone().map(|name| exact.get(name).copied()).collect();
    if places.contains(&None) {
        let taken: hashbrown::HashSet<_> = places.iter().flatten().copied().collect();
        let free = backwards().filter(|(at, _)| !taken.contains(at));
        let mut folded: hashbrown::HashMap<_, _> = free.map(|(at, it)| (fold(it), at)).collect();
        for (place, name) in places.iter_mut().zip(columns) {
            *place = place.or_else(|| folded.remove(&fold(name)));
        }
    }
    places
}
