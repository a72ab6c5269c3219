//! Keeps a table quick to read and cheap to store, beside whatever else writes it. Nothing here changes
//! its rows.

mod expiry;
mod health;
mod landing;
mod optimize;
mod orphans;
mod plan;
mod vacuum;

pub use self::health::{Health, Sizes};
pub use self::optimize::{Optimizing, Sorter};
pub use self::plan::Extent;
pub use self::vacuum::{Swept, VacuumOptions};
