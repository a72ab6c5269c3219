//! Functions, semantic views, retrievers, the ontology and actions, as those who would use them see them.

use arrow::array::RecordBatch;
use freshet_core::Result;
use freshet_sql::Planner;
use freshet_sql::parse::defined::{Field, What};
use freshet_sql::parse::{Name, ObjectKind, Word};

use crate::rows::{Row, rows};
use crate::scope::{Scope, sees};

rows! {
    pub struct DefinitionRow {
        /// `function`, `semantic view`, `retriever`, `object type`, `link type` or `action`.
        kind: &'static str,
        name: String,
        comment: Option<String>,
        /// A function's.
        language: Option<String>,
        is_aggregate: bool,
    }

    pub struct PartRow {
        name: String,
        /// `parameter`, `result`, `dimension`, `metric`, `key` or `property`; of a link, `from` or `to`; of an action, also
        /// `precondition` or `approval`.
        role: &'static str,
        /// Of a link, the object type. NULL if it can't be read.
        r#type: Option<String>,
        /// A parameter's, as SQL.
        default: Option<String>,
        comment: Option<String>,
    }
}

pub(crate) fn list(scope: &Scope, kind: Option<ObjectKind>) -> Vec<DefinitionRow> {
    let actor = scope.actor();
    let all = scope.all().filter_map(|it| it.1.defined());
    let all = all.filter(|it| {
        kind.is_none_or(|kind| it.kind() == kind) && sees(&actor, it.kind(), &it.name.text)
    });
    let rows = all.map(|it| {
        let function = if let What::Function(own) = &it.what { Some(own) } else { None };
        DefinitionRow {
            kind: it.kind().noun(),
            name: it.name.text.clone(),
            comment: it.comment.clone(),
            language: function
                .map(|it| it.language.map_or("sql".into(), |it| format!("{it:?}").to_lowercase())),
            is_aggregate: function.is_some_and(|it| it.is_aggregate),
        }
    });
    rows.collect()
}

pub(crate) fn describe(scope: &Scope, kind: ObjectKind, name: &Name) -> Result<RecordBatch> {
    let (planner, (defined, _)) = (
        &scope.freshet.planner,
        scope.defined(kind, &Word { text: name.to_string(), span: name.span }, None)?,
    );
    let spelled = |it| planner.data_type(it).ok().map(|it| Planner::type_name(&it));
    let types = |plan: Result<_>| {
        let columns =
            plan.and_then(|it| planner.columns(&it)).map(|it| it.fields).unwrap_or_default();
        Vec::from_iter(columns.iter().map(|it| Planner::type_name(it.data_type())))
    };
    let part = |name: &str, role, r#type| PartRow {
        name: name.into(),
        role,
        r#type,
        ..PartRow::default()
    };
    let field = |it: &Field, role, own| PartRow {
        comment: it.comment.clone(),
        ..part(&it.name.text, role, own)
    };
    let mut parts = Vec::from_iter(defined.parameters.iter().map(|it| PartRow {
        default: it.default.as_ref().map(ToString::to_string),
        comment: it.comment.clone(),
        ..part(&it.name.text, "parameter", spelled(&it.data_type))
    }));
    match &defined.what {
        What::Function(it) => parts.push(part(&defined.name.text, "result", spelled(&it.returns))),
        What::SemanticView(view) => {
            let all = view
                .dimensions
                .iter()
                .map(|it| (it, "dimension"))
                .chain(view.metrics.iter().map(|it| (it, "metric")));
            parts.extend(
                all.zip(scope.plans_of_fields(view)?)
                    .map(|((it, role), plan)| field(it, role, types(plan).pop())),
            );
        }
        What::Retriever(own) => {
            let columns = crate::retrievers::columns(scope, defined, own)
                .map(|it| it.fields.clone())
                .unwrap_or_default();
            parts.extend(
                columns
                    .iter()
                    .map(|it| part(it.name(), "result", Some(Planner::type_name(it.data_type())))),
            );
        }
        What::ObjectType(own) => {
            let mut types = types(scope.plan_of_objects(own)).into_iter();
            parts.extend(own.properties.iter().enumerate().map(|(nth, it)| {
                field(it, if nth == 0 { "key" } else { "property" }, types.next())
            }));
        }
        What::LinkType(own) => parts.extend(
            own.ends
                .iter()
                .zip(["from", "to"])
                .map(|(it, role)| part(&it.1.text, role, Some(it.0.text.clone()))),
        ),
        What::Action(own) => {
            parts.extend(own.preconditions.iter().map(|it| part(&it.1, "precondition", None)));
            parts.extend(
                crate::actions::options(defined)?
                    .approval
                    .then(|| part("another user must approve each call", "approval", None)),
            );
        }
    }
    PartRow::batch(parts)
}
