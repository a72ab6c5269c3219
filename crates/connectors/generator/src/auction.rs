//! The three tables of the Nexmark benchmark. Of each 50 events, the first is a person, three are auctions,
//! and the rest are bids.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array, RecordBatch, StringArray};
use freshet_core::Result;
use nexmark::EventGenerator;
use nexmark::config::NexmarkConfig;
use nexmark::event::{Event, EventType};
use schemars::JsonSchema;
use serde::Deserialize;

use crate::values::{Rows, times};

const CYCLE: u64 = 50;

#[derive(Clone, Copy, Debug, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Table {
    Person,
    Auction,
    Bid,
}

fn numbers<T>(all: &[T], of: fn(&T) -> usize) -> ArrayRef {
    Arc::new(Int64Array::from_iter_values(all.iter().map(|it| of(it) as i64)))
}

fn texts<T>(all: &[T], of: fn(&T) -> &str) -> ArrayRef {
    Arc::new(StringArray::from_iter_values(all.iter().map(of)))
}

impl Table {
    fn share(self) -> (EventType, Range<u64>) {
        match self {
            Self::Person => (EventType::Person, 0..1),
            Self::Auction => (EventType::Auction, 1..4),
            Self::Bid => (EventType::Bid, 4..CYCLE),
        }
    }

    pub fn has(self, event: u64) -> bool {
        self.share().1.contains(&(event % CYCLE))
    }

    /// `rows` are events of this table, with none left out between them.
    pub fn make(self, rows: &Rows, rate: u32) -> Result<RecordBatch> {
        let ((kind, share), first, rate) =
            (self.share(), rows.first().map_or(0, |it| it.0), rate as usize);
        let before =
            first / CYCLE * (share.end - share.start) + (first % CYCLE).saturating_sub(share.start);
        let config = NexmarkConfig {
            base_time: 0,
            first_rate: rate,
            next_rate: rate,
            ..NexmarkConfig::default()
        };
        let (mut persons, mut auctions, mut bids) = (Vec::new(), Vec::new(), Vec::new());
        for event in
            EventGenerator::new(config).with_type_filter(kind).with_offset(before).take(rows.len())
        {
            match event {
                Event::Person(it) => persons.push(it),
                Event::Auction(it) => auctions.push(it),
                Event::Bid(it) => bids.push(it),
            }
        }
        // The library's own times are single floats, and soon too coarse.
        let date_time = ("date_time", times(rows.iter().map(|it| it.1)));
        let columns = match self {
            Self::Person => vec![
                ("id", numbers(&persons, |it| it.id)),
                ("name", texts(&persons, |it| &it.name)),
                ("email_address", texts(&persons, |it| &it.email_address)),
                ("credit_card", texts(&persons, |it| &it.credit_card)),
                ("city", texts(&persons, |it| &it.city)),
                ("state", texts(&persons, |it| &it.state)),
                date_time,
                ("extra", texts(&persons, |it| &it.extra)),
            ],
            Self::Auction => vec![
                ("id", numbers(&auctions, |it| it.id)),
                ("item_name", texts(&auctions, |it| &it.item_name)),
                ("description", texts(&auctions, |it| &it.description)),
                ("initial_bid", numbers(&auctions, |it| it.initial_bid)),
                ("reserve", numbers(&auctions, |it| it.reserve)),
                date_time,
                (
                    "expires",
                    times(
                        auctions
                            .iter()
                            .zip(rows)
                            .map(|(it, row)| row.1 + (it.expires - it.date_time) as i64 * 1000),
                    ),
                ),
                ("seller", numbers(&auctions, |it| it.seller)),
                ("category", numbers(&auctions, |it| it.category)),
                ("extra", texts(&auctions, |it| &it.extra)),
            ],
            Self::Bid => vec![
                ("auction", numbers(&bids, |it| it.auction)),
                ("bidder", numbers(&bids, |it| it.bidder)),
                ("price", numbers(&bids, |it| it.price)),
                ("channel", texts(&bids, |it| &it.channel)),
                ("url", texts(&bids, |it| &it.url)),
                date_time,
                ("extra", texts(&bids, |it| &it.extra)),
            ],
        };
        Ok(RecordBatch::try_from_iter(columns)?)
    }
}
