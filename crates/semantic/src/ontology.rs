//! Objects and their links, as queries.

use datafusion::sql::sqlparser::ast::{FunctionArg, FunctionArgExpr, FunctionArguments};
use freshet_core::{Error, Result};
use freshet_sql::Planner;
use freshet_sql::parse::defined::{LinkType, ObjectType};
use freshet_sql::parse::template::{Template, quote};
use freshet_sql::parse::{Query, SqlExpr, Word};
use itertools::Itertools;

use crate::{find, word};

const MAX_LINKS: usize = 8;
const MAX_KEYS: usize = 10_000;

/// Where the types are looked up, by one who may use them.
pub trait Ontology {
    fn object_type(&self, name: &Word) -> Result<&ObjectType>;
    fn link_type(&self, name: &Word) -> Result<&LinkType>;
}

fn rows(own: &ObjectType, template: &mut Template) -> String {
    let properties = own
        .properties
        .iter()
        .map(|it| format!("{} AS {}", template.hole(&it.value), quote(&it.name.text)));
    format!("(SELECT {} FROM {}) objects", { properties }.join(", "), own.table.quoted())
}

fn plain(arguments: &[FunctionArg]) -> Option<Vec<&SqlExpr>> {
    arguments
        .iter()
        .map(
            |it| {
                if let FunctionArg::Unnamed(FunctionArgExpr::Expr(it)) = it {
                    Some(it)
                } else {
                    None
                }
            },
        )
        .collect()
}

pub fn all_of(own: &ObjectType) -> Result<Box<Query>> {
    let mut template = Template::default();
    let text = format!("SELECT * FROM {}", rows(own, &mut template));
    template.query(&text)
}

/// `objects(type)`.
pub fn objects(arguments: &[FunctionArg], ontology: &dyn Ontology) -> Result<Box<Query>> {
    match plain(arguments).as_deref() {
        Some([SqlExpr::Identifier(name)]) => all_of(ontology.object_type(&word(name))?),
        _ => Err(Error::invalid("`objects` takes the name of an object type")),
    }
}

/// `traverse(link, reverse(other), key, …)`.
pub fn traverse(arguments: &[FunctionArg], ontology: &dyn Ontology) -> Result<Box<Query>> {
    let link = |argument: &&SqlExpr| match argument {
        SqlExpr::Identifier(name) => Some((word(name), false)),
        SqlExpr::Function(call)
            if Planner::name_of_call(call).as_deref() == Some("reverse")
                && let FunctionArguments::List(list) = &call.args
                && let Some([SqlExpr::Identifier(name)]) = plain(&list.args).as_deref() =>
        {
            Some((word(name), true))
        }
        _ => None,
    };
    let arguments = plain(arguments).unwrap_or_default();
    let links = arguments.iter().map_while(link).collect_vec();
    let keys = &arguments[links.len()..];
    if !(1..=MAX_LINKS).contains(&links.len()) || !(1..=MAX_KEYS).contains(&keys.len()) {
        return Err(Error::invalid(format!(
            "a traversal takes from 1 to {MAX_LINKS} links, and then from 1 to {MAX_KEYS} keys"
        ))
        .with_help("write `traverse(link, reverse(other_link), 42, 43)`"));
    }
    let links: Vec<_> = links
        .iter()
        .map(|(name, is_reversed)| ontology.link_type(name).map(|it| (it, *is_reversed)))
        .try_collect()?;
    along(&links, keys, ontology)
}

/// The objects that are reached, each once, from those that have these keys. A link may be followed backwards.
pub fn along(
    links: &[(&LinkType, bool)],
    keys: &[&SqlExpr],
    ontology: &dyn Ontology,
) -> Result<Box<Query>> {
    let (mut template, mut reached) = (Template::default(), None::<(&Word, String)>);
    for (link, is_reversed) in links {
        let [near, far] = if *is_reversed { [1, 0] } else { [0, 1] };
        let end = |at: usize| {
            let own = ontology.object_type(&link.ends[at].0)?;
            let property =
                find("property", &link.ends[at].1, own.properties.iter().map(|it| &it.name))?;
            Ok::<_, Error>((own, quote(&own.properties[property].name.text)))
        };
        let ((from, near_property), (to, far_property)) = (end(near)?, end(far)?);
        let start = match reached {
            Some((own, rows)) if own.text == link.ends[near].0.text => rows,
            Some((own, _)) => {
                return Err(Error::invalid(format!(
                    "one link ends at {}, and the next begins at {}",
                    own.text, link.ends[near].0.text
                ))
                .with_help(
                    "a link is followed backwards as `reverse(link)`, or in `then` as `-link`",
                ));
            }
            None => {
                let keys = keys.iter().map(|it| template.hole(it)).join(", ");
                format!(
                    "{} WHERE {} IN ({keys})",
                    rows(from, &mut template),
                    quote(&from.properties[0].name.text)
                )
            }
        };
        let mut values = format!("SELECT {near_property} FROM {start}");
        if let Some((table, columns)) = &link.through {
            let [near, far] = [near, far].map(|it| template.hole(&columns[it]));
            values = format!(
                "SELECT far FROM (SELECT {near} AS near, {far} AS far FROM {}) links WHERE near IN ({values})",
                table.quoted()
            );
        }
        reached = Some((
            &link.ends[far].0,
            format!("{} WHERE {far_property} IN ({values})", rows(to, &mut template)),
        ));
    }
    template.query(&format!("SELECT * FROM {}", reached.map(|it| it.1).unwrap_or_default()))
}
