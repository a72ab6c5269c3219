//! What names mean. A script's own declarations come first, then the stored ones, then the lake.
//!
//! Declarations are kept as statements and bound when they are used, so a view always sees its
//! tables as they are now.

mod connections;
mod declare;

use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use datafusion::datasource::provider_as_source;
use datafusion::logical_expr::TableSource;
use freshet_core::connector::Surroundings;
use freshet_core::options::Options;
use freshet_core::{Error, Result, did_you_mean};
use freshet_lake::{Claims, Table, TableName};
use freshet_sql::parse::{
    self, CreateTable, CreateView, IfExists, Located, Name, ObjectKind, Statement, With,
};
use freshet_sql::{Relation, Relations};

pub(crate) use self::connections::STDOUT;
pub(crate) use self::declare::connected_name;
use crate::Freshet;

pub(crate) const LAKE: &str = "lake";
/// The namespace of a lake table whose name gives none.
const PUBLIC: &str = "public";
const MAX_VIEW_DEPTH: usize = 100;

pub(crate) struct Declared {
    pub located: Located,
    /// It comes from the database, so its spans point into no text at hand.
    is_stored: bool,
}

impl Declared {
    pub fn kind(&self) -> ObjectKind {
        match self.located.statement {
            Statement::CreateConnection(_) => ObjectKind::Connection,
            Statement::CreateView(_) => ObjectKind::View,
            _ => ObjectKind::Table,
        }
    }

    /// Says of an error in this declaration where to look.
    pub fn locate(&self, name: &str, error: Error) -> Error {
        if self.is_stored {
            return error.without_span().context(format!("the stored {} {name}", self.kind()));
        }
        match &self.located.statement {
            Statement::CreateConnection(it) => it.with.blame(error).at(it.name.span),
            Statement::CreateTable(it) => it.with.blame(error).at(it.name.span),
            _ => error.at(self.located.span),
        }
    }
}

/// Tables and views share their names; connections have their own.
fn space(kind: ObjectKind) -> &'static str {
    if kind == ObjectKind::Connection { "connection" } else { "relation" }
}

pub(crate) type Pinned = BTreeMap<String, Vec<String>>;

pub(crate) struct Scope<'a> {
    pub freshet: &'a Freshet,
    around: Surroundings,
    /// Whether new declarations are stored.
    is_lasting: bool,
    declared: BTreeMap<(&'static str, String), Declared>,
    /// Each source is bound once, so that all who read it can share one reading.
    sources: RefCell<HashMap<String, Arc<dyn TableSource>>>,
    /// The views being planned, outermost first.
    views: RefCell<Vec<String>>,
    /// The tables that a pipeline will write, which needn't exist yet.
    pub to_write: Vec<String>,
    /// For some sources, the only columns that they have.
    pub pinned: Pinned,
    pub claims: Claims,
}

impl<'a> Scope<'a> {
    pub fn load(freshet: &'a Freshet, around: Surroundings, is_lasting: bool) -> Result<Self> {
        let mut declared = BTreeMap::new();
        for definition in freshet.wait(freshet.meta.definitions())? {
            let parsed = parse::script(&definition.sql);
            let parsed = parsed.map_err(|it| {
                it.without_span().context(format!("the stored {}", definition.name))
            })?;
            for located in parsed {
                let stored = Declared { located, is_stored: true };
                declared.insert((space(stored.kind()), definition.name.clone()), stored);
            }
        }
        Ok(Self {
            freshet,
            around,
            is_lasting,
            declared,
            sources: RefCell::default(),
            views: RefCell::default(),
            to_write: Vec::new(),
            pinned: Pinned::new(),
            claims: Claims::default(),
        })
    }

    /// Lets the next statement look at its sources anew.
    pub fn forget_sources(&mut self) {
        self.sources.get_mut().clear();
    }

    /// The declaration of this name, among those whose names `kind` shares.
    pub fn get(&self, kind: ObjectKind, name: &Name) -> Option<&Declared> {
        self.declared.get(&(space(kind), name.bare()?.to_owned()))
    }

    pub fn all(&self) -> impl Iterator<Item = (&str, &Declared)> {
        self.declared.iter().map(|((_, name), declared)| (name.as_str(), declared))
    }

    /// The lake table of this name, or an error that suggests what was meant.
    pub fn lake_table(&self, name: &Name) -> Result<Table> {
        let (freshet, lake_name) = (self.freshet, lake_name(name)?);
        if let Some(table) = freshet.wait(freshet.lake.table(&lake_name))? {
            return Ok(table);
        }
        if self.to_write.contains(&lake_name.to_string()) {
            let error =
                Error::invalid(format!("a pipeline can't read {lake_name}, which it writes"));
            return Err(error.with_help("make its query a view, and read that").at(name.span));
        }
        let typed = name.to_string();
        let in_lake = freshet.wait(freshet.lake.tables())?;
        let same = in_lake
            .iter()
            .find(|it| it.name == lake_name.name)
            .map(|it| format!("did you mean `{it}`?"));
        let declared = self
            .all()
            .filter(|(_, it)| it.kind() != ObjectKind::Connection)
            .map(|(name, _)| name.to_owned());
        let help = match self.around.working_dir.join(&typed).is_file() {
            true => Some(format!("to read the file, put its path in single quotes: '{typed}'")),
            false => same.or_else(|| {
                did_you_mean(&typed, declared.chain(in_lake.iter().map(TableName::to_string)))
            }),
        };
        Err(Error::invalid(format!("there is no table `{typed}`")).or_help(help).at(name.span))
    }

    fn source(&self, key: String, table: &CreateTable, is_stored: bool) -> Result<Relation> {
        if let Some(bound) = self.sources.borrow().get(&key) {
            return Ok(Relation::Table(bound.clone()));
        }
        let (connection, options) = self.connection_of(table)?;
        let name = self.connection_name(table)?;
        let (table, options, connection) = match &self.freshet.stand_ins {
            Some(stand_ins) => {
                stand_ins.sources.replace(table, options, connection.database().is_some())?
            }
            None => (table.clone(), options, connection),
        };
        let (planner, only) = (&self.freshet.planner, self.pinned.get(&key).map(Vec::as_slice));
        let bound = planner.source_table(
            &table,
            options,
            (&name, connection.as_ref()),
            !is_stored,
            only,
        )?;
        self.sources.borrow_mut().insert(key, bound.clone());
        Ok(Relation::Table(bound))
    }

    fn view(&self, view: &CreateView) -> Result<Relation> {
        let name = &view.name.text;
        if self.views.borrow().contains(name) {
            return Err(Error::invalid(format!("the view {name} reads itself")));
        }
        if self.views.borrow().len() >= MAX_VIEW_DEPTH {
            return Err(Error::invalid(format!(
                "views are nested more than {MAX_VIEW_DEPTH} deep"
            )));
        }
        self.views.borrow_mut().push(name.clone());
        let planner = &self.freshet.planner;
        let plan =
            planner.query(&view.query, self).and_then(|plan| planner.rename(plan, &view.columns));
        self.views.borrow_mut().pop();
        Ok(Relation::View(Arc::new(plan?)))
    }
}

impl Relations for Scope<'_> {
    fn find(&self, name: &Name) -> Result<Relation> {
        if let Some(table) = self.in_database(name)? {
            return self.source(name.to_string(), &table, false).map_err(|it| it.at(name.span));
        }
        let Some(declared) = self.get(ObjectKind::Table, name) else {
            let provider = freshet_query::provider(self.lake_table(name)?);
            return Ok(Relation::Table(provider_as_source(provider)));
        };
        let relation = match &declared.located.statement {
            Statement::CreateTable(table) => {
                self.source(name.to_string(), table, declared.is_stored)
            }
            Statement::CreateView(view) => self.view(view),
            _ => Err(Error::internal("a relation is neither a table nor a view")),
        };
        relation.map_err(|error| declared.locate(&name.to_string(), error))
    }

    fn file(&self, path: &str) -> Result<Relation> {
        let name = format!("'{path}'");
        let options = [("path".to_owned(), path.into())].into_iter().collect();
        self.source(
            name.clone(),
            &undeclared(Name { parts: vec![name], span: None }, options),
            false,
        )
    }
}

/// A table that is only named, as if it had been declared with these options.
fn undeclared(name: Name, options: Options) -> CreateTable {
    CreateTable {
        name,
        if_exists: IfExists::Refuse,
        columns: Vec::new(),
        key: Vec::new(),
        watermark: None,
        partitioned_by: Vec::new(),
        with: With { options, keys: Vec::new() },
        query: None,
    }
}

pub(crate) fn lake_name(name: &Name) -> Result<TableName> {
    let (namespace, table) = match name.parts.as_slice() {
        [table] => (PUBLIC, table),
        [catalog, _] if catalog == LAKE => {
            let error = Error::invalid(format!("`{name}` lacks a namespace"));
            return Err(error.with_help("write `lake.namespace.table`").at(name.span));
        }
        [namespace, table] => (namespace.as_str(), table),
        [catalog, namespace, table] if catalog == LAKE => (namespace.as_str(), table),
        _ => {
            let error = Error::invalid(format!("`{name}` is in no catalog"));
            return Err(error
                .with_help(
                    "write `lake.namespace.table`, or `connection.schema.table` for a database's",
                )
                .at(name.span));
        }
    };
    Ok(TableName { namespace: namespace.to_owned(), name: table.clone() })
}
