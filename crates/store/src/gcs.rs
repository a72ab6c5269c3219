//! The client for one bucket of Google Cloud Storage.

use std::sync::Arc;

use freshet_core::{Error, Result, Secret, Secrets};
use object_store::gcp::{GcpCredential, GoogleCloudStorageBuilder};
use object_store::{ObjectStore, StaticCredentialProvider};
use schemars::JsonSchema;
use serde::Deserialize;

use crate::access::{check_literal, client_options, endpoint, fit_for_header, retries, variable};
use crate::loan::Lent;

/// A bucket of Google Cloud Storage. Each text may refer to secrets as `${NAME}`.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct GcsOptions {
    /// The bucket, which must exist.
    pub bucket: String,
    /// A service account's key file, as JSON text. Without it or a `token`, Google's application
    /// default credentials are used.
    pub service_account_key: Option<Secret>,
    /// An OAuth2 access token.
    pub token: Option<Secret>,
    /// The URL of another server with that API. It needs a key or a token.
    pub endpoint: Option<String>,
    /// Allows an `http://` endpoint on another machine.
    #[serde(default)]
    pub allow_http: bool,
}

impl GcsOptions {
    pub(crate) fn check(&self) -> Result<()> {
        match (&self.service_account_key, &self.token, &self.endpoint) {
            (Some(_), Some(_), _) => {
                Err(Error::invalid("give `service_account_key` or `token`, and not both"))
            }
            // The machine's own token would go to whoever is named.
            (None, None, Some(_)) => {
                Err(Error::invalid("`endpoint` needs `service_account_key` or `token`"))
            }
            _ => check_literal(self.endpoint.as_deref(), self.allow_http),
        }
    }

    pub(crate) fn connect(
        &self,
        bucket: &str,
        secrets: &Secrets,
        lent: Option<&Lent>,
    ) -> Result<Arc<dyn ObjectStore>> {
        self.check()?;
        let own = self.endpoint.as_deref().map(|it| secrets.expand(it)).transpose()?;
        let url = own.or_else(|| lent?.endpoint.clone());
        let mut builder = GoogleCloudStorageBuilder::new()
            .with_bucket_name(bucket)
            .with_client_options(client_options(url.is_some()))
            .with_retry(retries());
        if let Some(url) = url {
            builder = builder.with_base_url(&endpoint(&url, self.allow_http)?);
        }
        builder = match (lent, &self.service_account_key, &self.token) {
            (Some(lent), ..) => builder.with_credentials(lent.google()),
            (_, Some(key), _) => builder.with_service_account_key(key.reveal(secrets)?),
            (_, _, Some(token)) => {
                let bearer = fit_for_header(token.reveal(secrets)?)?;
                let fixed = StaticCredentialProvider::new(GcpCredential { bearer });
                builder.with_credentials(Arc::new(fixed))
            }
            _ => match variable(secrets, &["GOOGLE_APPLICATION_CREDENTIALS"]) {
                Some(file) => builder.with_application_credentials(file),
                None => builder,
            },
        };
        Ok(Arc::new(builder.build().map_err(Error::invalid)?))
    }
}
