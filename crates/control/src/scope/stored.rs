//! The stored declarations, parsed once for all statements until any process changes one.

use std::collections::BTreeMap;
use std::sync::Arc;

use freshet_core::Result;
use freshet_meta::Definition;
use freshet_sql::parse;
use parking_lot::Mutex;

use super::{Declared, space};
use crate::Freshet;

pub(super) type Declarations = BTreeMap<(&'static str, String), Declared>;

/// With the text of the database that they are of.
#[derive(Default)]
pub(crate) struct Stored(Mutex<(Option<String>, Arc<Declarations>)>);

pub(super) fn load(freshet: &Freshet) -> Result<Arc<Declarations>> {
    let look = || freshet.wait(freshet.meta.definitions_as_text());
    let text = look()?;
    if let (own, parsed) = &*freshet.stored.0.lock()
        && *own == text
    {
        return Ok(parsed.clone());
    }
    let mut parsed = Declarations::new();
    add(&mut parsed, &freshet.definitions()?)?;
    let parsed = Arc::new(parsed);
    if look()? == text {
        *freshet.stored.0.lock() = (text, parsed.clone());
    }
    Ok(parsed)
}

pub(super) fn add(all: &mut Declarations, definitions: &[Definition]) -> Result<()> {
    for Definition { name, sql, .. } in definitions {
        let parsed = parse::script(sql)
            .map_err(|it| it.without_span().context(format!("the stored {name}")))?;
        for located in parsed {
            let stored = Declared { located, is_stored: true };
            all.insert((space(stored.kind()), name.clone()), stored);
        }
    }
    Ok(())
}
