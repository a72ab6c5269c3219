//! A mirror has no plan. Its tables are those of its last checkpoint, and its columns those that the lake has by now.

use freshet_core::Result;
use freshet_sql::lineage::{Bearing, Lineage, Origins};
use freshet_state::Checkpoints;

use super::Flow;
use crate::Freshet;
use crate::mirror::{Bound, table_rows};

pub(crate) fn of_mirrors(
    freshet: &Freshet,
    pipeline: &str,
    mirrors: &[Bound],
    checkpoints: &Checkpoints,
) -> Result<Vec<Flow>> {
    let Some(manifest) = freshet.wait(checkpoints.latest())? else { return Ok(Vec::new()) };
    let mut flows = Vec::new();
    for row in table_rows(freshet, pipeline, mirrors, &manifest)? {
        let Some(found) = freshet.wait(row.mirror.lake.mirrored(&row.name))? else { continue };
        let (source, columns) = (row.source(), found.table.schema());
        let copies = columns.fields().iter().zip(&found.ids);
        let copies = copies.map(|(field, id)| {
            Origins::from_iter(
                id.map(|_| (source.clone(), field.name().clone(), Bearing::Identity)),
            )
        });
        let lineage =
            Lineage { columns: copies.collect(), tables: [source].into(), rows: Origins::new() };
        flows.push(Flow::new(&found.table.name().to_string(), columns, lineage));
    }
    Ok(flows)
}
