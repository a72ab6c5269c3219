//! Decides how a pipeline is spread. These are pure functions.

/// No run has more workers than there are key groups.
const MAX_WORKERS: u64 = 256;

/// Timely wants as many threads in each process, so their sum may be a little above what was asked for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shape {
    pub processes: usize,
    pub threads: u64,
}

/// From the fewest processes up.
pub fn shapes(parallelism: u64) -> impl Iterator<Item = Shape> {
    let all = (1..=parallelism)
        .map(move |it| Shape { processes: it as usize, threads: parallelism.div_ceil(it) });
    all.filter(|it| it.processes as u64 * it.threads <= MAX_WORKERS)
}

/// The fewest hosts that have room, of those with these free slots, and the threads on each. One that can't span hosts
/// makes do with the roomiest.
pub fn choose<T: Clone>(
    free: &[(T, u64)],
    parallelism: u64,
    can_span: bool,
) -> Option<(Vec<T>, u64)> {
    let mut free = Vec::from_iter(free.iter().filter(|it| it.1 > 0));
    free.sort_by_key(|it| std::cmp::Reverse(it.1));
    let parallelism = if can_span { parallelism } else { parallelism.min(free.first()?.1) };
    let shape = shapes(parallelism)
        .find(|it| free.get(it.processes - 1).is_some_and(|last| last.1 >= it.threads))?;
    Some((free[..shape.processes].iter().map(|it| it.0.clone()).collect(), shape.threads))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pipeline_takes_the_fewest_hosts_that_have_room() {
        let free = [('a', 2), ('b', 0), ('c', 3), ('d', 2)];
        assert_eq!(choose(&free, 3, true), Some((vec!['c'], 3)));
        assert_eq!(choose(&free, 4, true), Some((vec!['c', 'a'], 2)));
        assert_eq!(choose(&free, 5, true), Some((vec!['c', 'a', 'd'], 2)));
        assert_eq!(choose(&free, 7, true), None);
        assert_eq!(choose(&free, 7, false), Some((vec!['c'], 3)));
        assert_eq!(choose(&free[1..2], 1, false), None);
    }
}
