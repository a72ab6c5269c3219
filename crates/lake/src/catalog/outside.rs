//! Another's catalog, as a connection describes it.

use std::sync::Arc;

use freshet_core::connector::Surroundings;
use freshet_core::{Error, Result, Secret, Secrets};
use freshet_store::{S3Options, endpoint};
use percent_encoding::percent_decode_str;
use schemars::JsonSchema;
use serde::Deserialize;
use sqlx::ConnectOptions;
use sqlx::postgres::PgConnectOptions;
use url::Url;

use super::Backend;
use super::database::{Database, Postgres};
use super::rest::Rest;
use crate::{Lake, SqlCatalog};

/// An Iceberg catalog. Each text may refer to secrets as `${NAME}`.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
pub struct CatalogOptions {
    /// A REST catalog's URL, without its `/v1`; or `postgres://host:port/database`, for a SQL catalog.
    pub uri: String,
    /// What a REST catalog calls the warehouse. For a SQL catalog, where new tables go.
    pub warehouse: Option<String>,
    /// REST: a bearer token.
    pub token: Option<Secret>,
    /// REST: the client of OAuth2's client credentials flow.
    pub client_id: Option<String>,
    /// REST: its secret.
    pub client_secret: Option<Secret>,
    /// REST: the scope to ask for. By default `catalog`.
    pub scope: Option<String>,
    /// REST: where tokens come from. By default the catalog's own `/v1/oauth/tokens`.
    pub oauth2_server_uri: Option<String>,
    /// REST: sign requests with AWS's SigV4, for this service, such as `glue` or `s3tables`.
    pub signing_name: Option<String>,
    /// REST: reach a table's files with the credentials that the catalog hands out for it.
    pub vended_credentials: Option<bool>,
    /// SQL: the user in Postgres.
    pub user: Option<String>,
    /// SQL: its password.
    pub password: Option<Secret>,
    /// SQL: the catalog's name in the database. By default, the connection's.
    pub catalog_name: Option<String>,
    /// The AWS region, for S3 and for signing.
    pub region: Option<String>,
    /// The URL of an S3-compatible server.
    pub endpoint: Option<String>,
    /// AWS keys, for S3 and for signing. Without them, the default credential chain is used.
    pub access_key_id: Option<Secret>,
    /// The secret that goes with `access_key_id`.
    pub secret_access_key: Option<Secret>,
    /// The token that goes with temporary keys.
    pub session_token: Option<Secret>,
    /// An AWS role to assume.
    pub role_arn: Option<String>,
    /// Allows `http://` URLs on another machine.
    #[serde(default)]
    pub allow_http: bool,
}

impl CatalogOptions {
    pub(super) fn aws(&self) -> S3Options {
        let Self {
            region,
            endpoint,
            access_key_id,
            secret_access_key,
            session_token,
            role_arn,
            allow_http,
            ..
        } = self.clone();
        S3Options {
            region,
            endpoint,
            allow_http,
            access_key_id,
            secret_access_key,
            session_token,
            role_arn,
            ..S3Options::default()
        }
    }

    fn is_sql(&self) -> bool {
        ["postgres://", "postgresql://"].iter().any(|it| self.uri.starts_with(it))
    }

    fn check(&self) -> Result<()> {
        let of_oauth = [
            ("client_secret", self.client_secret.is_some()),
            ("scope", self.scope.is_some()),
            ("oauth2_server_uri", self.oauth2_server_uri.is_some()),
        ];
        let ways = [
            ("token", self.token.is_some()),
            ("client_id", self.client_id.is_some()),
            ("signing_name", self.signing_name.is_some()),
        ];
        let of_rest =
            [&ways[..], &of_oauth, &[("vended_credentials", self.vended_credentials.is_some())]]
                .concat();
        let of_sql = [
            ("user", self.user.is_some()),
            ("password", self.password.is_some()),
            ("catalog_name", self.catalog_name.is_some()),
        ];
        let given = |all: &[(&'static str, bool)]| {
            Vec::from_iter(all.iter().filter(|it| it.1).map(|it| it.0))
        };
        let problem = match (self.is_sql(), &given(&of_rest)[..], &given(&of_sql)[..]) {
            (true, [first, ..], _) => format!("option `{first}` is for a REST catalog"),
            (false, _, [first, ..]) => format!("option `{first}` is for a SQL catalog"),
            (true, ..) if self.warehouse.is_none() => {
                "a SQL catalog needs the option `warehouse`".into()
            }
            (true, ..) if self.user.is_none() => "a SQL catalog needs the option `user`".into(),
            _ if let [one, other, ..] = given(&ways)[..] => {
                format!("give `{one}` or `{other}`, and not both")
            }
            _ if let (None, [first, ..]) = (&self.client_id, &given(&of_oauth)[..]) => {
                format!("option `{first}` needs `client_id`")
            }
            _ if self.client_id.is_some() && self.client_secret.is_none() => {
                "option `client_id` needs `client_secret`".into()
            }
            _ => return self.aws().check().and_then(|()| self.check_uri()),
        };
        Err(Error::invalid(problem))
    }

    fn check_uri(&self) -> Result<()> {
        let checked = match self.is_sql() {
            _ if self.uri.contains("${") => Ok(()),
            true => database_of(&self.uri).map(drop),
            false => endpoint(&self.uri, self.allow_http).map(drop),
        };
        checked.map_err(|it| it.context("option `uri`"))
    }

    fn postgres(&self, secrets: &Secrets) -> Result<PgConnectOptions> {
        // An empty one keeps this process's own `PGPASSWORD` from being sent.
        let password = self.password.as_ref().map(|it| it.reveal(secrets)).transpose()?;
        Ok(database_of(&secrets.expand(&self.uri)?)?
            .username(&secrets.expand(self.user.as_deref().unwrap_or_default())?)
            .password(&password.unwrap_or_default())
            .application_name("freshet")
            .disable_statement_logging())
    }
}

fn database_of(uri: &str) -> Result<PgConnectOptions> {
    let url = Url::parse(uri).ok().filter(|it| it.username().is_empty() && it.password().is_none());
    let wrong = || {
        Error::invalid("it must be like `postgres://host:5432/database?sslmode=require`")
            .with_help("give `user` and `password` as options of their own")
    };
    let url = url.filter(|it| it.path().len() > 1).ok_or_else(wrong)?;
    let options = PgConnectOptions::new_without_pgpass()
        .host(url.host_str().ok_or_else(wrong)?.trim_matches(['[', ']']))
        .port(url.port().unwrap_or(5432))
        .database(&percent_decode_str(&url.path()[1..]).decode_utf8_lossy());
    url.query_pairs().try_fold(options, |options, (key, value)| match &*key {
        "sslmode" => Ok(options.ssl_mode(value.parse().map_err(Error::invalid)?)),
        _ => Err(wrong()),
    })
}

impl Lake {
    /// Another catalog, with this one's stores and caches. It reaches nothing yet.
    pub fn outside(
        &self,
        name: &str,
        options: CatalogOptions,
        around: &Surroundings,
    ) -> Result<Self> {
        options.check()?;
        let secrets = around.secrets.clone();
        let stores = self.files.stores().clone().with_s3(options.aws(), secrets.clone());
        let files = self
            .files
            .apart(stores.confined(around.confinement.clone()), format!("{name} {options:?}"));
        let backend = if options.is_sql() {
            let name = secrets.expand(options.catalog_name.as_deref().unwrap_or(name))?;
            let mut warehouse = secrets.expand(options.warehouse.as_deref().unwrap_or_default())?;
            if !warehouse.contains("://") {
                warehouse = around.working_dir.join(warehouse).display().to_string();
            }
            let postgres = Postgres {
                options: Box::new(move || options.postgres(&secrets)),
                licence: Box::new(|| None),
                idle: None.into(),
            };
            let catalog = SqlCatalog { name, database: Database::Postgres(postgres.into()) };
            Backend::Pointers { catalog: Arc::new(catalog), warehouse }
        } else {
            Backend::Rest(Arc::new(Rest::new(options, secrets, files.clone())))
        };
        Ok(Self {
            name: name.into(),
            backend,
            files,
            clock: self.clock.clone(),
            writing: Arc::default(),
            defaults: self.defaults.clone(),
        })
    }
}
