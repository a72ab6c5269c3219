//! Views as relations: a plain one's query, or a materialized one's rows.

use std::collections::HashMap;
use std::sync::Arc;

use datafusion::logical_expr::LogicalPlan;
use freshet_core::options::Options;
use freshet_core::{Error, Result};
use freshet_live::{Layout, VIEWS, ViewOptions};
use freshet_sql::parse::{
    Age, CreateIndex, CreateView, Located, Name, ObjectKind, Statement, tables_named,
};
use freshet_sql::{Relation, Relations};
use itertools::Itertools;

use super::{Declared, RELATION, Scope, stored, undeclared};
use crate::Script;
use crate::pipeline::Pipeline;

const MAX_VIEW_DEPTH: usize = 100;
/// A view is planned anew wherever it is named, so each that names another twice doubles the work.
const MAX_VIEW_USES: usize = 2_000;
/// A stored view may be older than that limit, or have grown as those that it reads were replaced.
pub(super) const MAX_STORED_VIEW_USES: usize = 1_000_000;
const MAX_INDEX_COLUMNS: usize = 32;

fn too_many_uses(most: usize) -> Error {
    Error::invalid(format!("a view is made of more than {most} uses of views"))
}

impl Scope<'_> {
    /// How many uses of views planning it would count, at least. Each view's text is looked at once.
    fn least_uses(
        &self,
        view: &CreateView,
        depth: usize,
        known: &mut HashMap<String, usize>,
    ) -> usize {
        if let Some(uses) = known.get(&view.name.text) {
            return *uses;
        } else if depth == MAX_VIEW_DEPTH {
            return 0;
        }
        // It may read itself, which planning refuses.
        known.insert(view.name.text.clone(), 0);
        let mut uses = 1_usize;
        for name in tables_named(&view.query) {
            if let Some(declared) = self.declared.get(&(RELATION, name))
                && let Statement::CreateView(inner) = &declared.located.statement
                && inner.with.is_none()
            {
                uses = uses.saturating_add(self.least_uses(inner, depth + 1, known));
            }
        }
        known.insert(view.name.text.clone(), uses);
        uses
    }

    /// Does `plan` as a part of planning a view.
    fn within<T>(&self, view: &CreateView, plan: impl FnOnce() -> Result<T>) -> Result<T> {
        let name = &view.name.text;
        if self.cancel.is_cancelled() {
            return Err(freshet_query::cancelled());
        }
        if self.views.borrow().contains(name) {
            return Err(Error::invalid(format!("the view {name} reads itself")));
        }
        if self.views.borrow().len() >= MAX_VIEW_DEPTH {
            return Err(Error::invalid(format!(
                "views are nested more than {MAX_VIEW_DEPTH} deep"
            )));
        }
        if self.views.borrow().is_empty() {
            let most = if view.age == Age::New { MAX_VIEW_USES } else { MAX_STORED_VIEW_USES };
            self.view_uses.set((0, most));
        }
        let (uses, most) = self.view_uses.get();
        if uses == most {
            return Err(too_many_uses(most));
        }
        self.view_uses.set((uses + 1, most));
        self.views.borrow_mut().push(name.clone());
        let planned = plan();
        self.views.borrow_mut().pop();
        planned
    }

    pub fn view_query(&self, view: &CreateView) -> Result<LogicalPlan> {
        // To get that far by planning would take a minute.
        if view.age == Age::Stored
            && self.views.borrow().is_empty()
            && self.least_uses(view, 0, &mut HashMap::new()) > MAX_STORED_VIEW_USES
        {
            return Err(too_many_uses(MAX_STORED_VIEW_USES));
        }
        let planner = &self.freshet.planner;
        let plan =
            self.within(view, || planner.rename(planner.query(&view.query, self)?, &view.columns))?;
        let Some(with) = &view.with else { return Ok(plan) };
        let expiring = |it: ViewOptions| match it.expire_by {
            Some(column) => {
                planner.expiring(plan, &column, it.expire_after.map(|it| it.0).unwrap_or_default())
            }
            None => Ok(plan),
        };
        ViewOptions::parse(&with.options).and_then(expiring).map_err(|it| with.blame(it))
    }

    /// One that a script has declared for itself is computed where it is read, as a plain view is.
    pub(super) fn view(&self, view: &CreateView, declared: &Declared) -> Result<Relation> {
        let (freshet, name) = (self.freshet, &view.name.text);
        if view.with.is_none() || !declared.is_stored {
            return self.view_query(view).map(|it| Relation::View(it.into()));
        } else if let Some(bound) = self.sources.borrow().get(&(name.clone(), VIEWS.into())) {
            return Ok(Relation::Table(bound.clone()));
        } else if self.followed.is_some() {
            self.within(view, || match freshet.service() {
                // One that is only assumed is only explained.
                Err(error) if !self.is_assumed(name) => {
                    Err(error.context("following a materialized view"))
                }
                _ => Ok(()),
            })?;
        }
        let connection = freshet.all_views().table(name, self.layout_of(name, &declared.located)?);
        let (table, only) = (
            undeclared(Name { parts: vec![name.clone()], span: None }, Options::new()),
            self.pinned.get(name).map(Vec::as_slice),
        );
        let bound = freshet.planner.source_table(
            &table,
            Options::new(),
            (VIEWS, connection.as_ref()),
            false,
            only,
        )?;
        self.sources.borrow_mut().insert((name.clone(), VIEWS.into()), bound.clone());
        Ok(self.of_dataset(freshet_lake::TableName::new(super::PUBLIC, name).to_string(), bound))
    }

    fn is_assumed(&self, name: &str) -> bool {
        self.assumed.iter().any(|it| it.kind == RELATION && it.name == name)
    }

    /// A batch reads what the view shows, and a pipeline what its query gives, which differ while a new one loads.
    fn layout_of(&self, name: &String, located: &Located) -> Result<Arc<Layout>> {
        let freshet = self.freshet;
        let is_new = self.is_assumed(name)
            && freshet.stored_view(name)?.is_none_or(|it| it.fingerprint != located.fingerprint);
        if !is_new {
            let view = if freshet.is_server() {
                freshet.views.find(name)?
            } else {
                freshet.open_view(located)?
            };
            if !freshet.is_server() && !self.is_listing() && view.is_blank() {
                freshet.restore_view(&view)?;
                view.snapshot().ok_or_else(|| {
                    Error::invalid("it has never been loaded").with_help("start `freshet serve`")
                })?;
                if view.is_stale() {
                    tracing::warn!(
                        "no server runs, so the view {name} is as its last checkpoint has it"
                    );
                }
            }
            let shown =
                view.snapshot().filter(|_| self.followed.is_none() && self.assumed.is_empty());
            if let Some(layout) = shown
                .map(|it| it.layout().clone())
                .map_or_else(|| freshet.known_layout(&view), |it| Ok(Some(it)))?
            {
                return Ok(layout);
            }
        }
        // Views that read each other would be planned for ever.
        let outer = self.views.borrow().clone();
        let script = Script {
            text: located.text.clone(),
            age: Age::Stored,
            assumes: self.assumed.clone(),
            within: outer,
            ..Script::default()
        };
        let pipeline = Pipeline::bind(
            freshet,
            &freshet.config,
            &script,
            self.around.clone(),
            &freshet_access::Actor::UNCHECKED,
        )?;
        pipeline
            .view
            .map(|it| it.layout)
            .ok_or_else(|| Error::internal("a view's pipeline keeps none"))
    }

    pub(super) fn check_index(&self, index: &CreateIndex) -> Result<()> {
        let (view, names) = (&index.view, || index.columns.iter().map(|it| &it.text));
        if self
            .get(ObjectKind::Materialized, view)
            .is_none_or(|it| it.kind() != ObjectKind::Materialized)
        {
            return Err(self
                .find(view)
                .err()
                .unwrap_or(Error::invalid(format!(
                    "only a materialized view has indexes, and {view} is none"
                )))
                .at(view.span));
        } else if !(1..=MAX_INDEX_COLUMNS).contains(&names().count()) || !names().all_unique() {
            return Err(Error::invalid(format!(
                "an index has from 1 to {MAX_INDEX_COLUMNS} columns, each once"
            ))
            .at(index.name.span));
        }
        let layout = Layout::new(&*crate::inspect::columns(self, view)?, None)?;
        index
            .columns
            .iter()
            .try_for_each(|it| layout.column(&it.text).map(drop).map_err(|error| error.at(it.span)))
    }

    /// Whether a name is that of a materialized view that the server keeps.
    pub fn is_kept(&self, name: &Name) -> bool {
        self.get(ObjectKind::Materialized, name).is_some_and(|it| it.is_stored)
    }

    /// What the script has declared for its own length, in order.
    pub fn declared_here(&self) -> Vec<Located> {
        let own = self.all().filter(|it| {
            !it.1.is_stored
                && !self.is_lasting
                && ![ObjectKind::Stream, ObjectKind::Index, ObjectKind::Action]
                    .contains(&it.1.kind())
        });
        own.map(|it| it.1.located.clone()).sorted_by_key(|it| it.span).collect()
    }

    /// Sees a materialized view and the indexes as they are stored now.
    pub fn reload(&mut self, view: &str) -> Result<()> {
        let (stored, all) = (stored::load(self.freshet)?, Arc::make_mut(&mut self.declared));
        let is_meant = |key: &(&str, String)| {
            key.0 == super::INDEX || (key.0, key.1.as_str()) == (RELATION, view)
        };
        all.retain(|key, _| !is_meant(key));
        all.extend(
            stored.iter().filter(|it| is_meant(it.0)).map(|it| (it.0.clone(), it.1.clone())),
        );
        Ok(())
    }
}
