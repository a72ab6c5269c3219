//! LDAP: a search finds the user's entry, and a bind as that proves the password.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use freshet_core::{Error, Result, Secret, Secrets};
use ldap3::{LdapConnAsync, LdapConnSettings, LdapError, Scope, SearchEntry, ldap_escape};
use schemars::JsonSchema;
use serde::Deserialize;
use url::Url;

use crate::reach::Reach;
use crate::{Vouched, named_secret};

const MARK: &str = "{0}";
const REFERRAL: u32 = 10;
const NO_SUCH_OBJECT: u32 = 32;
const INVALID_CREDENTIALS: u32 = 49;
/// OpenLDAP's and Active Directory's.
const IDS: [&str; 2] = ["entryUUID", "objectGUID"];
const MEMBER_OF: &str = "memberOf";

#[derive(Deserialize, JsonSchema)]
pub(crate) struct LdapOptions {
    /// Like `ldaps://ldap.example.com`.
    url: String,
    /// Turns an `ldap://` connection into one under TLS.
    #[serde(default)]
    starttls: bool,
    /// The account that searches. Without it, searches are anonymous.
    bind_dn: Option<String>,
    /// Its password, as `${NAME}`.
    bind_password: Option<Secret>,
    /// Where users are.
    user_base_dn: String,
    /// Finds one, with `{0}` for the name. By default that is its `username_attribute`.
    user_filter: Option<String>,
    /// The attribute that has a user's name. By default `uid`; Active Directory's is `sAMAccountName`.
    username_attribute: Option<String>,
    /// Where groups are. Only those there count; without it, all of a user's `memberOf`.
    group_base_dn: Option<String>,
    /// Finds a user's groups there, besides `memberOf`, with `{0}` for its DN and `{1}` for its name. By default `(member={0})`.
    group_filter: Option<String>,
    /// The attribute that has a group's name. By default `cn`.
    group_name_attribute: Option<String>,
}

pub struct Ldap {
    options: LdapOptions,
    reach: Reach,
    url: Url,
    password: String,
}

fn values<'a>(entry: &'a SearchEntry, name: &'a str) -> impl Iterator<Item = &'a String> {
    entry.attrs.iter().filter(|it| it.0.eq_ignore_ascii_case(name)).flat_map(|it| it.1)
}

/// Each `{n}` becomes that value, as text.
fn fill(filter: &str, values: [&str; 2]) -> String {
    let parts = filter.split(MARK).map(|it| it.replace("{1}", &ldap_escape(values[1])));
    Vec::from_iter(parts).join(&ldap_escape(values[0]))
}

impl Ldap {
    pub(crate) fn new(options: LdapOptions, reach: Reach, secrets: &Secrets) -> Result<Self> {
        let url = match options.starttls {
            true => reach.url("with `starttls`, option `url`", &options.url, ["ldap"; 2])?,
            false => reach.url("option `url`", &options.url, ["ldap", "ldaps"])?,
        };
        let password = named_secret("bind_password", options.bind_password.as_ref(), secrets)?
            .unwrap_or_default();
        if options.bind_dn.is_some() == password.is_empty() {
            return Err(Error::invalid("the options `bind_dn` and `bind_password` go together"));
        } else if options.group_base_dn.is_none() && options.group_filter.is_some() {
            return Err(Error::invalid("option `group_filter` needs `group_base_dn`"));
        }
        for (name, filter) in
            [("user_filter", &options.user_filter), ("group_filter", &options.group_filter)]
        {
            if filter.as_ref().is_some_and(|it| {
                fill(it, ["a"; 2]) == *it || ldap3::parse_filter(fill(it, ["a"; 2])).is_err()
            }) {
                return Err(Error::invalid(format!(
                    "option `{name}` must be a filter with `{MARK}` in it"
                )));
            }
        }
        Ok(Self { options, reach, url, password })
    }

    async fn connected<T>(
        &self,
        work: impl AsyncFnOnce(&mut ldap3::Ldap) -> Result<T, LdapError>,
    ) -> Result<T> {
        let all = async {
            let settings = LdapConnSettings::new()
                .set_starttls(self.options.starttls)
                .set_config(self.reach.tls.clone());
            let (connection, mut ldap) =
                LdapConnAsync::from_url_with_settings(settings, &self.url).await?;
            let _driver =
                tokio_util::task::AbortOnDropHandle::new(tokio::spawn(connection.drive()));
            if let Some(account) = &self.options.bind_dn {
                ldap.simple_bind(account, &self.password).await?.success()?;
            }
            let done = work(&mut ldap).await;
            _ = ldap.unbind().await;
            done
        };
        let done =
            tokio::time::timeout(self.reach.timeout, all).await.unwrap_or_else(|it| Err(it.into()));
        let explain = |error| match error {
            LdapError::LdapResult { result } if result.rc == INVALID_CREDENTIALS => {
                Error::unavailable("it refuses `bind_dn` and `bind_password`")
            }
            LdapError::LdapResult { result } if result.rc == NO_SUCH_OBJECT => {
                Error::unavailable("it lacks `user_base_dn` or `group_base_dn`, or hides it")
            }
            other => Error::unavailable(other),
        };
        done.map_err(|it| explain(it).context(&self.url))
    }

    pub(crate) async fn check(&self) -> Result<()> {
        self.connected(async |ldap| self.find(ldap, "freshet").await.map(drop)).await
    }

    fn name_attribute(&self) -> &str {
        self.options.username_attribute.as_deref().unwrap_or("uid")
    }

    async fn find(
        &self,
        ldap: &mut ldap3::Ldap,
        name: &str,
    ) -> Result<Vec<SearchEntry>, LdapError> {
        let filter = self
            .options
            .user_filter
            .clone()
            .unwrap_or(format!("({}={MARK})", self.name_attribute()));
        let wanted = [self.name_attribute(), MEMBER_OF, IDS[0], IDS[1]];
        search(ldap, &self.options.user_base_dn, Scope::Subtree, &fill(&filter, [name; 2]), &wanted)
            .await
    }

    /// `None` if there is no such user, or the password is wrong.
    pub async fn sign_in(&self, name: &str, password: &str) -> Result<Option<Vouched>> {
        // To a directory, a bind without a password is an anonymous one, and succeeds.
        if password.is_empty() || name.is_empty() {
            return Ok(None);
        }
        self.connected(async |ldap| {
            let found = self.find(ldap, name).await?;
            let ([entry], Some(name)) = (&found[..], found.first().and_then(|it| values(it, self.name_attribute()).min())) else {
                if !found.is_empty() {
                    tracing::warn!("`user_filter` finds several entries for a name, or one without `username_attribute`");
                }
                return Ok(None);
            };
            let groups = self.groups(ldap, entry, name).await?;
            let bound = ldap.simple_bind(&entry.dn, password).await?;
            if bound.rc == INVALID_CREDENTIALS {
                return Ok(None);
            }
            bound.success()?;
            let binary = entry.bin_attrs.iter().filter(|it| it.0.eq_ignore_ascii_case(IDS[1])).flat_map(|it| it.1);
            let id = IDS.iter().flat_map(|it| values(entry, it)).cloned().chain(binary.map(|it| BASE64_STANDARD.encode(it))).next();
            Ok(Some(Vouched { id: id.unwrap_or(entry.dn.to_lowercase()), name: name.clone(), groups, until: None }))
        })
        .await
    }

    /// Directories differ in which side records a membership.
    async fn groups(
        &self,
        ldap: &mut ldap3::Ldap,
        user: &SearchEntry,
        name: &str,
    ) -> Result<Vec<String>, LdapError> {
        let (wanted, base) = (
            [self.options.group_name_attribute.as_deref().unwrap_or("cn")],
            &self.options.group_base_dn,
        );
        let mut all = Vec::new();
        if let Some(base) = base {
            let filter = fill(
                self.options.group_filter.as_deref().unwrap_or("(member={0})"),
                [&user.dn, name],
            );
            all = search(ldap, base, Scope::Subtree, &filter, &wanted).await?;
        }
        let plain = |dn: &str| format!(",{dn}").to_lowercase().replace(", ", ",");
        let is_within =
            |dn: &&String| base.as_ref().is_none_or(|it| plain(dn).ends_with(&plain(it)));
        for dn in values(user, MEMBER_OF).filter(is_within) {
            if all.iter().all(|it| it.dn != *dn) {
                match search(ldap, dn, Scope::Base, "(objectClass=*)", &wanted).await {
                    // One that has gone, is elsewhere or can't be read gives nothing.
                    Err(LdapError::LdapResult { result })
                        if [REFERRAL, NO_SUCH_OBJECT].contains(&result.rc) => {}
                    found => all.extend(found?),
                }
            }
        }
        Ok(all.iter().flat_map(|it| values(it, wanted[0])).cloned().collect())
    }
}

async fn search(
    ldap: &mut ldap3::Ldap,
    base: &str,
    scope: Scope,
    filter: &str,
    wanted: &[&str],
) -> Result<Vec<SearchEntry>, LdapError> {
    let (entries, _) = ldap.search(base, scope, filter, wanted).await?.success()?;
    Ok(entries.into_iter().map(SearchEntry::construct).collect())
}
