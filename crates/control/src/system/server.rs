//! The tables of `system` that describe the server itself.

use freshet_access::{Object, Privilege};
use freshet_core::Result;
use freshet_core::options::schema_of;

use crate::catalogs::ICEBERG;
use crate::provider_options;
use crate::rows::{At, rows};
use crate::scope::Scope;

rows! {
    /// The server, and whoever asks.
    pub struct ServerRow {
        version: &'static str,
        /// NULL for a local command.
        started_at: Option<At>,
        now: At,
        is_in_maintenance: bool,
        /// NULL where there are no users.
        user_name: Option<String>,
        is_admin: bool,
        /// Whether it has `MONITOR ON SYSTEM`.
        may_monitor: bool,
    }

    pub struct SettingRow {
        key: String,
        /// Secrets are hidden.
        value: String,
        origin: String,
    }

    pub struct TypeRow {
        /// `connection` or `identity provider`.
        kind: &'static str,
        r#type: &'static str,
        /// Their JSON Schema.
        options: String,
        /// That of a table's options.
        table_options: Option<String>,
    }
}

pub fn server(scope: &Scope) -> ServerRow {
    let (service, actor) = (scope.freshet.service.as_ref(), scope.actor());
    ServerRow {
        version: env!("CARGO_PKG_VERSION"),
        started_at: service.map(|it| At(it.started_at)),
        now: At(scope.freshet.clock.now()),
        is_in_maintenance: service.is_some_and(|it| it.is_in_maintenance()),
        user_name: actor.user().map(String::from),
        is_admin: actor.is_admin(),
        may_monitor: actor.may(Privilege::Monitor, &Object::SYSTEM),
    }
}

pub fn settings(scope: &Scope) -> Vec<SettingRow> {
    scope
        .freshet
        .config
        .entries()
        .into_iter()
        .map(|it| SettingRow { key: it.key, value: it.value, origin: it.origin })
        .collect()
}

pub fn types(scope: &Scope) -> Result<Vec<TypeRow>> {
    let text = |it: schemars::Schema| it.as_value().to_string();
    let connectors = scope
        .freshet
        .wiring
        .connectors
        .iter()
        .map(|it| (it.kind(), it.connection_options(), it.table_options()));
    let iceberg = (
        ICEBERG,
        schema_of::<freshet_lake::CatalogOptions>(),
        schema_of::<freshet_lake::SourceOptions>(),
    );
    let connections = connectors.chain([iceberg]).map(|it| {
        Ok(TypeRow {
            kind: "connection",
            r#type: it.0,
            options: text(it.1),
            table_options: Some(text(it.2)),
        })
    });
    let providers = freshet_sso::KINDS.map(|it| {
        Ok(TypeRow {
            kind: "identity provider",
            r#type: it,
            options: text(provider_options(it)?),
            table_options: None,
        })
    });
    connections.chain(providers).collect()
}
