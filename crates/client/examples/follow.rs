//! Follows the view `v` from its archive on, and prints the ids that have the tag `a` after each change: `follow URL FOLDER`.

use freshet_client::{Change, Client};
use serde::Deserialize;

#[derive(Deserialize)]
struct Tagged {
    id: u64,
    tag: String,
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let [_, url, folder] = &Vec::from_iter(std::env::args())[..] else {
        return Err("give a URL and a folder".into());
    };
    let ((changed, mut changes), mut view) =
        (tokio::sync::mpsc::unbounded_channel(), Client::new(url)?.view::<Tagged>("v"));
    let by_tag = view.sorted(|it| (it.tag.clone(), it.id));
    view.archive(folder).on_change(move |all| {
        let mut counts = [0; 3];
        for change in all {
            counts[match change {
                Change::Insert(_) => 0,
                Change::Update { .. } => 1,
                Change::Delete(_) => 2,
            }] += 1;
        }
        _ = changed.send(counts);
    });
    let view = view.start();
    while let Some(counts) = changes.recv().await {
        let ids = Vec::from_iter(
            view.read()
                .range(&by_tag, ("a".into(), 0)..=("a".into(), u64::MAX))
                .map(|it| it.id.to_string()),
        );
        println!("{}", serde_json::json!({"changes": counts, "a": ids}));
    }
    println!("{}", view.failed().await.status.unwrap_or_default());
    Ok(())
}
