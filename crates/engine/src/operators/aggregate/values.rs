//! The calls that must remember a group's values, each in a keyed state of its own.

use arrow::array::{ArrayRef, BooleanArray, Int64Array, RecordBatch};
use arrow::buffer::NullBuffer;
use arrow::compute::SortOptions;
use arrow::datatypes::DataType;
use datafusion::logical_expr::EmitTo;
use freshet_core::Result;
use freshet_eval::{BATCH_ROWS, Rows};
use freshet_sql::error::running;
use freshet_state::{ByteRows, Keyed, Keys, decode};

use super::{Call, Method};
use crate::operators::Site;
use crate::operators::accumulator::{accumulator, filter_of};
use crate::operators::changes::{Changelog, leading_time};
use crate::operators::ranked::{Item, Ranked, sorted_items, split};
use crate::operators::timers::Timers;

pub(super) enum Values {
    /// How often each value is there, under its group's key and itself. Where groups close, the
    /// timers remove them.
    Distinct(Keyed, Option<Timers>),
    /// With the items that were tallied, and each one's group and place.
    Extreme(Box<Ranked>, SortOptions, Changelog, Vec<(usize, usize)>),
    All(Keyed),
}

impl Values {
    pub fn new(nth: usize, method: &Method, closes: bool, site: &Site) -> Result<Option<Self>> {
        let name = format!("values of call {}", nth + 1);
        Ok(Some(match *method {
            Method::Fold | Method::Linear(_) => return Ok(None),
            Method::Distinct(_) => {
                let (table, mut timers) = (site.table(&name)?, closes.then(Timers::default));
                timers.iter_mut().try_for_each(|it| it.set_by_key(&table))?;
                Self::Distinct(table, timers)
            }
            Method::Extreme { is_greatest } => {
                let order = SortOptions { descending: is_greatest, nulls_first: false };
                Self::Extreme(
                    Ranked::new(&name, false, site)?.into(),
                    order,
                    Changelog::default(),
                    Vec::new(),
                )
            }
            Method::Recompute => Self::All(site.table(&name)?),
        }))
    }

    pub fn tables(&mut self) -> Vec<&mut Keyed> {
        match self {
            Self::Distinct(table, _) | Self::All(table) => vec![table],
            Self::Extreme(ranked, ..) => ranked.tables().collect(),
        }
    }

    /// What is held outside its tables.
    pub fn memory(&self) -> usize {
        match self {
            Self::Distinct(_, timers) => timers.as_ref().map_or(0, Timers::memory),
            Self::Extreme(_, _, items, _) => items.bytes(),
            Self::All(_) => 0,
        }
    }

    /// Takes rows, with their keys and groups. For distinct values, gives each row's effect on them:
    /// 1 if its value is new, -1 if that is gone, and else 0.
    pub fn add(
        &mut self,
        call: &Call,
        rows: &Rows,
        keys: &Keys,
        groups: &[usize],
    ) -> Result<Option<Int64Array>> {
        let arguments = rows.batch.project(&call.arguments.clone().collect::<Vec<_>>())?;
        let mut counted = filter_of(call.filter, rows.batch.columns())
            .map(|it| NullBuffer::new(it.into_parts().0));
        for column in arguments.columns().iter().filter(|_| !matches!(self, Self::All(_))) {
            counted = NullBuffer::union(counted.as_ref(), column.logical_nulls().as_ref());
        }
        let counted =
            (0..rows.len()).filter(|row| counted.as_ref().is_none_or(|it| it.is_valid(*row)));
        let encoded = || ByteRows::encode(arguments.columns(), rows.len());
        match self {
            Self::Distinct(table, timers) => {
                let (values, mut names, mut effects) =
                    (encoded()?, Keys::default(), vec![0; rows.len()]);
                for row in counted {
                    names.push_within(keys.get(row), values.get(row));
                    let name = names.get(names.len() - 1);
                    let handle = table.open(name)?;
                    let old =
                        table.value(handle).first_chunk().map_or(0, |it| i64::from_le_bytes(*it));
                    let new = old + rows.weight(row);
                    effects[row] = i64::from(new > 0) - i64::from(old > 0);
                    match new {
                        ..=0 => table.put(handle, &[])?,
                        2.. if rows.weights.is_none() => table.touch(handle)?,
                        _ => table.put(handle, &[&new.to_le_bytes()])?,
                    }
                    if let Some(timers) = timers.as_mut().filter(|_| old == 0) {
                        timers.set(name, leading_time(name.bytes));
                    }
                }
                return Ok(Some(effects.into()));
            }
            Self::Extreme(_, order, items, numbers) => {
                let all = sorted_items(rows, &[(call.arguments.start, *order)], &arguments)?;
                for row in counted {
                    numbers.push((groups[row], items.len()));
                    items.push(&[all.rows.get(row)], all.weights[row]);
                }
            }
            Self::All(table) => {
                let values = encoded()?;
                for row in counted {
                    table.add(keys.get(row), values.get(row), rows.weight(row))?;
                }
            }
        }
        Ok(None)
    }

    /// Comes before the results of a tally are asked for, in the order of its groups.
    pub fn sort(&mut self) {
        if let Self::Extreme(.., places) = self {
            places.sort_unstable_by(|a, b| b.cmp(a));
        }
    }

    /// The call's result for each of the tallied groups from `first` on, unless it is folded.
    pub fn results(
        &mut self,
        call: &Call,
        input: &RecordBatch,
        keys: &Keys,
        first: usize,
    ) -> Result<Option<ArrayRef>> {
        let types = input.columns()[call.arguments.clone()].iter().map(|it| it.data_type().clone());
        let types: Vec<DataType> = types.collect();
        match self {
            Self::Distinct(..) => Ok(None),
            Self::Extreme(ranked, _, items, places) => {
                let mut results = ByteRows::default();
                for (group, key) in (first..).zip(keys.iter()) {
                    let others = places.iter().rposition(|it| it.0 != group).map_or(0, |it| it + 1);
                    let own = places.drain(others..);
                    let changes = own.map(|it| (items.rows.get(it.1), items.weights[it.1]));
                    let tell = |_: &[Item], new: &[Item]| {
                        results.push(&[new.first().map_or(&[0], |it| split(it.0).1)]);
                    };
                    ranked.update(key, changes, |it| it.first().map(|_| 1), tell)?;
                }
                if places.is_empty() {
                    *items = Changelog::default();
                }
                Ok(decode(&types, &mut results.iter().collect::<Vec<_>>())?.pop())
            }
            Self::All(table) => {
                let mut all = accumulator(&call.function).map_err(running)?;
                let (mut values, mut groups) = (ByteRows::default(), Vec::new());
                let mut add = |values: ByteRows, groups: Vec<usize>| {
                    let columns = decode(&types, &mut values.iter().collect::<Vec<_>>())?;
                    // Without a filter, a group that has no value would be taken to have had one.
                    let every = BooleanArray::from(vec![true; groups.len()]);
                    all.update_batch(&columns, &groups, Some(&every), keys.len()).map_err(running)
                };
                for (group, key) in keys.iter().enumerate() {
                    let Some(handle) = table.find(key)? else { continue };
                    for (value, weight) in table.items(handle) {
                        for _ in 0..weight {
                            values.push(&[value]);
                            groups.push(group);
                            if groups.len() == BATCH_ROWS {
                                add(std::mem::take(&mut values), std::mem::take(&mut groups))?;
                            }
                        }
                    }
                }
                add(values, groups)?;
                all.evaluate(EmitTo::All).map(Some).map_err(running)
            }
        }
    }

    /// Forgets some values of groups that have closed. False if there are none.
    pub fn close(&mut self, closed: i64) -> Result<bool> {
        let Self::Distinct(table, Some(timers)) = self else { return Ok(false) };
        let due = timers.take_before(closed, BATCH_ROWS);
        due.iter().try_for_each(|key| table.remove(key))?;
        Ok(!due.is_empty())
    }
}
