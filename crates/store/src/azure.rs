//! The client for one container of Azure Blob Storage.

use std::sync::Arc;

use freshet_core::{Error, Result, Secret, Secrets};
use object_store::ObjectStore;
use object_store::azure::{AzureConfigKey, MicrosoftAzureBuilder};
use schemars::JsonSchema;
use serde::Deserialize;

use crate::access::{check_literal, client_options, endpoint, retries, variable};
use crate::loan::Lent;

/// Where the identity comes from, if no credential is given. Without these it is the machine's.
const IDENTITY: [(&str, AzureConfigKey); 5] = [
    ("AZURE_CLIENT_ID", AzureConfigKey::ClientId),
    ("AZURE_CLIENT_SECRET", AzureConfigKey::ClientSecret),
    ("AZURE_TENANT_ID", AzureConfigKey::AuthorityId),
    ("AZURE_FEDERATED_TOKEN_FILE", AzureConfigKey::FederatedTokenFile),
    ("AZURE_AUTHORITY_HOST", AzureConfigKey::AuthorityHost),
];

/// A container of Azure Blob Storage. Each text may refer to secrets as `${NAME}`.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct AzureOptions {
    /// The storage account.
    pub account: String,
    /// The container, which must exist.
    pub container: String,
    /// The account's key. Without it or a `sas_token`, the identity in the `AZURE_` variables is used,
    /// or else the machine's managed one.
    pub access_key: Option<Secret>,
    /// A shared access signature.
    pub sas_token: Option<Secret>,
    /// The account's URL, if it isn't in Azure's public cloud. It needs a key or a signature.
    pub endpoint: Option<String>,
    /// Allows an `http://` endpoint on another machine.
    #[serde(default)]
    pub allow_http: bool,
}

impl AzureOptions {
    pub(crate) fn check(&self) -> Result<()> {
        match (&self.access_key, &self.sas_token, &self.endpoint) {
            (Some(_), Some(_), _) => {
                Err(Error::invalid("give `access_key` or `sas_token`, and not both"))
            }
            // The machine's own token would go to whoever is named.
            (None, None, Some(_)) => {
                Err(Error::invalid("`endpoint` needs `access_key` or `sas_token`"))
            }
            _ => check_literal(self.endpoint.as_deref(), self.allow_http),
        }
    }

    /// `name` is like `container@account.dfs.core.windows.net`.
    pub(crate) fn connect(
        &self,
        name: &str,
        secrets: &Secrets,
        lent: Option<&Lent>,
    ) -> Result<Arc<dyn ObjectStore>> {
        self.check()?;
        let mut words = name.split(['@', '.']);
        let own = self.endpoint.as_deref().map(|it| secrets.expand(it)).transpose()?;
        let url = own.or_else(|| lent?.endpoint.clone());
        if url.is_none() && !name.ends_with(".dfs.core.windows.net") {
            return Err(Error::invalid("only Azure's public cloud is known by its name")
                .with_help("write `.dfs.core.windows.net`, and give the account's connection an `endpoint`"));
        }
        let mut builder = MicrosoftAzureBuilder::new()
            .with_container_name(words.next().unwrap_or_default())
            .with_account(words.next().unwrap_or_default())
            .with_client_options(client_options(url.is_some()))
            .with_retry(retries());
        if let Some(url) = url {
            builder = builder.with_endpoint(endpoint(&url, self.allow_http)?);
        }
        builder = match (lent, &self.access_key, &self.sas_token) {
            (Some(lent), ..) => builder.with_credentials(lent.azure()),
            (_, Some(key), _) => builder.with_access_key(key.reveal(secrets)?),
            (_, _, Some(token)) => builder.with_sas_authorization(pairs(&token.reveal(secrets)?)),
            _ => IDENTITY.into_iter().fold(builder, |builder, (name, key)| {
                variable(secrets, &[name])
                    .into_iter()
                    .fold(builder, |it, own| it.with_config(key, own))
            }),
        };
        Ok(Arc::new(builder.build().map_err(Error::invalid)?))
    }
}

/// The parts of a shared access signature.
pub(crate) fn pairs(token: &str) -> Vec<(String, String)> {
    url::form_urlencoded::parse(token.trim_start_matches('?').as_bytes()).into_owned().collect()
}
