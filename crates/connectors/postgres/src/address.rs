//! Where a connection leads, from its URL and its fields, with its secrets resolved.

use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use freshet_core::connector::Surroundings;
use freshet_core::options::{self, Options, Period};
use freshet_core::{Error, Result};
use itertools::Itertools;
use percent_encoding::percent_decode_str;

use crate::options::{ChannelBinding, ConnectionOptions, SslMode};

const DEFAULT_PORT: u16 = 5432;
const IN_QUERY: [&str; 11] = [
    "host",
    "port",
    "database",
    "user",
    "password",
    "sslmode",
    "sslrootcert",
    "sslcert",
    "sslkey",
    "channel_binding",
    "connect_timeout",
];

#[derive(Clone)]
pub(crate) struct Address {
    pub hosts: Vec<Host>,
    pub database: String,
    pub user: String,
    pub password: Option<String>,
    pub sslmode: SslMode,
    pub roots: Option<Roots>,
    /// A certificate and its key.
    pub identity: Option<(PathBuf, PathBuf)>,
    pub channel_binding: ChannelBinding,
    pub timeout: Duration,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Host {
    pub name: String,
    pub port: u16,
}

#[derive(Clone)]
pub(crate) enum Roots {
    System,
    File(PathBuf),
}

impl Host {
    pub fn is_socket(&self) -> bool {
        self.name.starts_with('/')
    }

    /// `name`, `name:port`, or either with an IPv6 address in brackets.
    fn parse(text: &str, port: u16) -> Result<Self> {
        let is_port = |(name, _): &(&str, &str)| name.ends_with(']') || !name.contains([':', '/']);
        let (name, port) = match text.rsplit_once(':').filter(is_port) {
            Some((name, own)) => {
                (name, own.parse().map_err(|_| Error::invalid("a host's port is no number"))?)
            }
            None => (text, port),
        };
        let name = name.trim_start_matches('[').trim_end_matches(']');
        Ok(Self { name: if name.is_empty() { "localhost" } else { name }.into(), port })
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.name, self.port)
    }
}

impl Address {
    pub fn new(own: &ConnectionOptions, around: &Surroundings) -> Result<Self> {
        let secrets = &around.secrets;
        let url = own.url.as_ref().map(|it| it.reveal(secrets)).transpose()?;
        let mut parts = url.as_deref().map_or_else(|| Ok(Options::new()), split_url)?;
        let url_password = parts.shift_remove("password");
        let url: ConnectionOptions =
            options::parse(&parts).map_err(|it| it.context("its `url`"))?;
        let text = |own: &Option<String>, url: &Option<String>| match own {
            Some(own) => secrets.expand(own).map(Some),
            None => Ok(url.clone()),
        };
        let port = own.port.or(url.port).unwrap_or(DEFAULT_PORT);
        let hosts = text(&own.host, &url.host)?.unwrap_or_default();
        let mut hosts: Vec<_> =
            hosts.split(',').map(|it| Host::parse(it.trim(), port)).try_collect()?;
        if own.host.is_none() {
            hosts.iter_mut().for_each(|it| it.port = own.port.unwrap_or(it.port));
        }
        let user = text(&own.user, &url.user)?.ok_or_else(|| {
            Error::invalid("missing option `user`").with_help("give it, or a `url` that has one")
        })?;
        let path = |it: String| {
            let path = around.working_dir.join(it);
            around.confinement.check(&path).map(|()| path)
        };
        let roots = text(&own.sslrootcert, &url.sslrootcert)?
            .map(|it| if it == "system" { Ok(Roots::System) } else { path(it).map(Roots::File) })
            .transpose()?;
        let is_system = matches!(roots, Some(Roots::System));
        let sslmode = own.sslmode.or(url.sslmode);
        let sslmode =
            sslmode.unwrap_or(if is_system { SslMode::VerifyFull } else { SslMode::Prefer });
        // Any server can have a certificate from a public authority, for some name.
        if (is_system && sslmode != SslMode::VerifyFull)
            || (roots.is_none() && sslmode == SslMode::VerifyCa)
        {
            return Err(Error::invalid(
                "option `sslmode`: the system's authorities need 'verify-full'",
            )
            .with_help("use that, or name your own authority's file in `sslrootcert`"));
        }
        let identity = match (text(&own.sslcert, &url.sslcert)?, text(&own.sslkey, &url.sslkey)?) {
            (Some(certificate), Some(key)) => Some((path(certificate)?, path(key)?)),
            (None, None) => None,
            _ => return Err(Error::invalid("the options `sslcert` and `sslkey` go together")),
        };
        let password = own.password.as_ref().map(|it| it.reveal(secrets)).transpose()?;
        let binding = own.channel_binding.or(url.channel_binding);
        Ok(Self {
            hosts,
            database: text(&own.database, &url.database)?.unwrap_or_else(|| user.clone()),
            user,
            password: password.or_else(|| Some(url_password?.as_str()?.to_owned())),
            sslmode,
            roots: roots.or((sslmode == SslMode::VerifyFull).then_some(Roots::System)),
            identity,
            channel_binding: binding.unwrap_or(ChannelBinding::Prefer),
            timeout: own.connect_timeout.or(url.connect_timeout).unwrap_or(Period::seconds(10)).0,
        })
    }
}

/// The options that a URL stands for. libpq's URLs may have several hosts, or a user and none, so
/// a general parser refuses them. No error repeats any of it.
fn split_url(url: &str) -> Result<Options> {
    let wrong = |what: &str| Error::invalid(format!("option `url`: {what}"));
    let rest = url.trim().strip_prefix("postgresql://").or(url.trim().strip_prefix("postgres://"));
    let rest = rest.ok_or_else(|| wrong("it must start with postgresql://"))?;
    let (rest, query) = rest.split_once('?').unwrap_or((rest, ""));
    let (authority, database) = rest.split_once('/').unwrap_or((rest, ""));
    let is_stray =
        |it: &str| !it.is_empty() && it.split_once('=').is_none_or(|it| it.0.contains('@'));
    if database.contains('@')
        || query.split('&').any(is_stray)
        || (query.contains('@') && !authority.contains('@') && database.is_empty())
    {
        return Err(wrong("a `/` or `?` in its password must be written as %2F or %3F"));
    }
    let (login, host) = authority.rsplit_once('@').unwrap_or(("", authority));
    let (user, password) = login.split_once(':').unwrap_or((login, ""));
    let parts = [("user", user), ("password", password), ("host", host), ("database", database)];
    let query = query.split('&').map(|it| it.split_once('=').unwrap_or((it, "")));
    let mut options = Options::new();
    for (key, value) in parts.into_iter().chain(query).filter(|it| !it.1.is_empty()) {
        let value = percent_decode_str(value).decode_utf8().map_err(|_| wrong("it isn't UTF-8"))?;
        let (key, value) = match key {
            "dbname" => ("database", value.into_owned()),
            "connect_timeout" => (key, format!("{value}s")),
            _ if IN_QUERY.contains(&key) => (key, value.into_owned()),
            _ => {
                let help = format!("its parameters may be {}", IN_QUERY.join(", "));
                return Err(wrong("it has a parameter that is not supported").with_help(help));
            }
        };
        options.insert(key.into(), value.into());
    }
    Ok(options)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn urls_are_read_as_libpq_reads_them() {
        let url = "postgres://a%40b:p%2Fw@h1:1,[::1]/shop?sslmode=require&connect_timeout=3";
        let expected = json!({"user": "a@b", "password": "p/w", "host": "h1:1,[::1]",
            "database": "shop", "sslmode": "require", "connect_timeout": "3s"});
        assert_eq!(serde_json::Value::Object(split_url(url).unwrap()), expected);
        let hosts = ["h1:1", "[::1]", "[::1]:2", "::1", "/run/a:b", ""];
        let hosts = hosts.map(|it| Host::parse(it, 9).unwrap().to_string());
        assert_eq!(hosts, ["h1:1", "::1:9", "::1:2", "::1:9", "/run/a:b:9", "localhost:9"]);
    }

    #[test]
    fn no_error_shows_a_password() {
        for url in [
            "mysql://u:hunter2@h",
            "postgres://u:hun/ter2@h/d",
            "postgres://u:a?hunter2=1@h",
            "postgres://u:p@ter2?x@h/d",
        ] {
            let error = split_url(url).unwrap_err();
            assert!(!format!("{error:?}").contains("ter2"), "{error}");
        }
    }
}
