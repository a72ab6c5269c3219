//! A service, and one of its URLs.

use std::sync::Arc;

use freshet_core::connector::Surroundings;
use freshet_core::options::{Options, part};
use freshet_core::{Error, ErrorKind, Result, Secret};
use freshet_messages::net::Net;
use freshet_messages::web::{Login, Reply, Url, Web};
use freshet_messages::{Intake, refuse};

use crate::options::{ConnectionOptions, Headers, NOT_BELOW, TableOptions};

#[derive(Clone)]
pub struct Service {
    options: Arc<ConnectionOptions>,
    pub net: Net,
}

#[derive(Clone)]
pub struct Endpoint {
    pub service: Service,
    pub options: TableOptions,
}

impl Service {
    pub fn new(written: &Options, around: &Surroundings) -> Result<Self> {
        let service = Self { options: Arc::new(part(written)?), net: Net::new(written, around)? };
        refuse([(
            service.options.token.is_some() && service.options.username.is_some(),
            "give either the option `token` or `username`",
        )])?;
        service.login().map(drop).map(|()| service)
    }

    fn login(&self) -> Result<Login<'_>> {
        let ConnectionOptions { username, password, token, headers, allow_http, .. } =
            self.options.as_ref();
        let lines = match headers {
            Some(Headers::Several(all)) => all.as_slice(),
            Some(Headers::One(only)) => std::slice::from_ref(only),
            None => &[],
        };
        let mut headers = Vec::from_iter(token.clone().map(|it| ("authorization", "Bearer ", it)));
        for line in lines {
            let (name, value) = line.as_written().split_once(':').ok_or_else(|| {
                Error::invalid("option `headers`: each must be like 'Name: value'")
            })?;
            headers.push((name.trim(), "", Secret::new(value.trim())));
        }
        Ok(Login {
            username: username.as_deref(),
            password: password.as_ref(),
            headers,
            signs: false,
            allow_http: *allow_http,
        })
    }

    pub fn web(&self) -> Result<Web> {
        Web::new(&self.net, &self.options.url, self.login()?)
    }
}

impl Endpoint {
    /// Without its query, which may hold a key.
    pub fn describe(&self) -> String {
        let path =
            self.options.path.as_deref().and_then(|it| it.split('?').next()).unwrap_or_default();
        format!("HTTP's /{}", path.trim_start_matches('/'))
    }

    pub fn open(&self) -> Result<(Web, Url)> {
        let (web, written) =
            (self.service.web()?, self.options.path.as_deref().unwrap_or_default());
        refuse([(
            written.contains("${"),
            "option `path`: a secret belongs in the connection's `url` or `headers`",
        )])?;
        let url = below(&web.url, written)?;
        Ok((web, url))
    }
}

/// A service's URL with a table's `path`, and the queries of both.
pub fn below(base: &Url, written: &str) -> Result<Url> {
    let (mut url, (path, query)) = (base.clone(), written.split_once('?').unwrap_or((written, "")));
    if !path.is_empty() {
        let folder = format!("{}/", base.path().trim_end_matches('/'));
        url.set_path(&format!("{folder}{}", path.trim_start_matches('/')));
        // A URL has other ways to spell `..`, such as `%2e%2e`.
        refuse([(!url.path().starts_with(&folder), NOT_BELOW)])?;
    }
    let queries =
        Vec::from_iter(base.query().into_iter().chain([query]).filter(|it| !it.is_empty()));
    url.set_query(Some(queries.join("&")).filter(|it| !it.is_empty()).as_deref());
    Ok(url)
}

/// The error of a reply that is no success, once any time that it asks for has passed.
pub async fn failure(web: &Web, reply: &Reply, intake: &Intake) -> Error {
    let error = web.error(reply);
    if let Some(pause) = reply.retry_after().filter(|_| error.kind() == ErrorKind::Unavailable) {
        intake.pause(&error, pause).await;
    }
    error
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_spelling_of_a_path_leads_out_of_the_url() {
        let base = Url::parse("http://localhost/api?key=1").unwrap();
        assert_eq!(below(&base, "a?b=2").unwrap().as_str(), "http://localhost/api/a?key=1&b=2");
        for path in ["%2e%2e/admin", "a/.%2E/%2e./admin", "..\\admin"] {
            assert!(below(&base, path).is_err(), "{path}");
        }
    }
}
