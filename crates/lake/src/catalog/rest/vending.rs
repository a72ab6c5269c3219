//! The credentials that a catalog hands out with a table. Loading the table again renews them.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use freshet_core::time::{Clock, Micros, micros};
use freshet_core::{Error, Result};
use freshet_store::{Lender, Lent, Loan};
use http::Method;
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::Value;

use super::client::Client;
use crate::TableName;

/// For one that doesn't say when it expires. AWS's last 15 minutes at least.
const LIFE: Duration = Duration::from_secs(600);

type Settings = HashMap<String, Value>;

/// What comes with a table.
#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(super) struct Grants {
    config: Option<Settings>,
    storage_credentials: Option<Vec<Scoped>>,
}

#[derive(Deserialize)]
struct Scoped {
    prefix: String,
    config: Settings,
}

impl Grants {
    pub fn setting(&self, key: &str) -> Option<&str> {
        self.config.as_ref()?.get(key)?.as_str()
    }

    /// Those of the longest prefix of `location`, before the general ones.
    fn of(&self, location: &str) -> HashMap<&str, &str> {
        let (folder, scoped) = (format!("{location}/"), self.storage_credentials.iter().flatten());
        let own =
            scoped.filter(|it| folder.starts_with(&it.prefix)).max_by_key(|it| it.prefix.len());
        let all = self.config.iter().chain(own.map(|it| &it.config)).flatten();
        all.filter_map(|(key, value)| Some((key.as_str(), value.as_str()?))).collect()
    }

    /// With the time to renew it: once half of what it has left is gone.
    fn loan(&self, location: &str) -> Result<(Loan, Micros)> {
        let (settings, now) = (self.of(location), Clock::system().now());
        let get = |key: &str| settings.get(key).map(|it| it.to_string());
        // Azure's keys end in the account's host, or in its name.
        let host = location.split(['@', '/']).nth(3).unwrap_or_default();
        let of_account = |key: &str| {
            get(&format!("{key}.{host}"))
                .or_else(|| get(&format!("{key}.{}", host.split('.').next()?)))
        };
        let (loan, expiry) = if let Some((key_id, secret)) =
            get("s3.access-key-id").zip(get("s3.secret-access-key"))
        {
            (
                Loan::Aws { key_id, secret, token: get("s3.session-token") },
                get("s3.session-token-expires-at-ms"),
            )
        } else if let Some(token) = get("gcs.oauth2.token") {
            (Loan::Google(token), get("gcs.oauth2.token-expires-at"))
        } else if let Some(token) = of_account("adls.sas-token") {
            (Loan::Azure(token), of_account("adls.sas-token-expires-at-ms"))
        } else {
            return Err(Error::failed("the catalog vends no credentials for this table")
                .with_help(
                    "leave out `vended_credentials`, and give the connection keys of its own",
                ));
        };
        let left = expiry
            .and_then(|it| it.parse::<i64>().ok())
            .map(|it| it.saturating_mul(1000).saturating_sub(now));
        Ok((loan, now.saturating_add(left.map_or(micros(LIFE), |it| it / 2))))
    }
}

pub(super) struct Vendor {
    client: Arc<Client>,
    table: TableName,
    pub location: String,
    held: Mutex<(Loan, Micros)>,
    /// Held by the one who renews.
    renewing: tokio::sync::Mutex<()>,
}

impl Vendor {
    pub fn new(
        client: &Arc<Client>,
        table: &TableName,
        location: &str,
        grants: &Grants,
    ) -> Result<(Arc<Self>, Lent)> {
        let (held, settings) = (grants.loan(location)?.into(), grants.of(location));
        let (client, table, renewing) = (client.clone(), table.clone(), Default::default());
        let vendor = Arc::new(Self { client, table, location: location.into(), held, renewing });
        let first =
            |keys: [&str; 2]| keys.iter().find_map(|it| settings.get(it)).map(|it| it.to_string());
        let (endpoint, region) =
            (first(["s3.endpoint", "gcs.service.host"]), first(["client.region", "s3.region"]));
        Ok((vendor.clone(), Lent { lender: vendor, endpoint, region }))
    }

    pub fn take(&self, grants: &Grants) -> Result<()> {
        grants.loan(&self.location).map(|new| *self.held.lock() = new)
    }
}

#[async_trait]
impl Lender for Vendor {
    async fn loan(&self) -> Result<Loan> {
        let _turn = self.renewing.lock().await;
        if self.held.lock().1 <= Clock::system().now() {
            let url = self.client.routes().await?.table(&self.table)?;
            self.take(&self.client.call(Method::GET, &url, None, None).await?.json()?)?;
        }
        Ok(self.held.lock().0.clone())
    }
}
