//! Times lookups in a copy of a view that has a column `aid`, from 1 up: `lookups URL VIEW`. It prints nanoseconds.

use std::hint::black_box;
use std::time::Instant;

use freshet_client::Client;

const LOOKUPS: u64 = 5_000_000;

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let [_, url, name] = &Vec::from_iter(std::env::args())[..] else {
        return Err("give a URL and a view".into());
    };
    let mut accounts = Client::new(url)?
        .view_with(name, |row| Ok((row.get::<u64>("aid")?, row.get::<i64>("abalance")?)));
    let by_id = accounts.index(|it| it.0);
    let accounts = accounts.start();
    accounts.ready().await?;
    let (rows, started, mut id) = (accounts.read().len() as u64, Instant::now(), 1_u64);
    for _ in 0..LOOKUPS {
        // Each id comes of the row before, so that lookups can't overlap.
        let found = accounts.get(&by_id, &((id >> 20) % rows + 1)).ok_or("a row is missing")?;
        id = id.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(black_box(found.0) | 1);
    }
    println!("{}", started.elapsed().as_nanos() / u128::from(LOOKUPS));
    Ok(())
}
