//! Where a bucket's credentials come from: its keys or AWS's default chain, optionally traded for
//! those of a role. They are fetched on first use, and again shortly before they expire.

use std::collections::HashMap;
use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use freshet_core::{Error, Result, Secret, Secrets};
use object_store::CredentialProvider;
use object_store::aws::AwsCredential;
use reqsign_aws_v4::{
    AssumeRoleCredentialProvider, Credential, DefaultCredentialProvider, RequestSigner,
    StaticCredentialProvider,
};
use reqsign_command_execute_tokio::TokioCommandExecute;
use reqsign_core::{
    Context, Env, HttpSend, ProvideCredential, ProvideCredentialDyn, Signer, SigningCredential,
};
use reqsign_file_read_tokio::TokioFileRead;
use tokio::sync::{Mutex, OnceCell};

use crate::access::{fit_for_header, variable};
use crate::s3::{S3Options, summarize};

type Provider = Box<dyn ProvideCredentialDyn<Credential = Credential>>;

pub(crate) struct Credentials {
    context: Context,
    provider: Provider,
    current: Mutex<Option<Credential>>,
}

impl Credentials {
    pub fn new(options: &S3Options, region: &str, secrets: &Secrets) -> Result<Self> {
        let sts = variable(secrets, &["AWS_ENDPOINT_URL_STS", "AWS_ENDPOINT_URL"]);
        let context = Context::new()
            .with_env(Environment(secrets.clone()))
            .with_file_read(TokioFileRead)
            .with_command_execute(TokioCommandExecute)
            .with_http_send(Http { sts, client: OnceCell::new() });
        let role = options.role_arn.as_deref().map(|it| secrets.expand(it)).transpose()?;
        let reveal = |it: &Option<Secret>| it.as_ref().map(|it| it.reveal(secrets)).transpose();
        let provider = match (reveal(&options.access_key_id)?, reveal(&options.secret_access_key)?)
        {
            (Some(id), Some(secret)) => {
                let mut keys = StaticCredentialProvider::new(&id, &secret);
                if let Some(token) = reveal(&options.session_token)?.filter(|it| !it.is_empty()) {
                    keys = keys.with_session_token(&token);
                }
                assume(role, keys, region, &context)
            }
            _ => assume(role, DefaultCredentialProvider::new(), region, &context),
        };
        Ok(Self { context, provider, current: Mutex::default() })
    }

    async fn fetch(&self) -> Result<Credential> {
        let found = self.provider.provide_credential_dyn(&self.context).await.map_err(|error| {
            let message = format!("could not get AWS credentials: {error}");
            if error.is_retryable() { Error::unavailable(message) } else { Error::failed(message) }
        })?;
        let found = found.ok_or_else(|| {
            Error::failed("no AWS credentials were found").with_help(
                "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or give an s3 connection keys",
            )
        })?;
        let headers = [Some(&found.access_key_id), found.session_token.as_ref()];
        headers.into_iter().flatten().try_for_each(|it| fit_for_header(it.clone()).map(drop))?;
        Ok(found)
    }
}

fn assume(
    role: Option<String>,
    base: impl ProvideCredential<Credential = Credential>,
    region: &str,
    context: &Context,
) -> Provider {
    let Some(role) = role else { return Box::new(base) };
    let signer = Signer::new(context.clone(), base, RequestSigner::new("sts", region));
    let provider = AssumeRoleCredentialProvider::new(role, signer)
        .with_role_session_name("freshet".into())
        .with_region(region.into())
        .with_regional_sts_endpoint();
    Box::new(provider)
}

#[async_trait]
impl CredentialProvider for Credentials {
    type Credential = AwsCredential;

    async fn get_credential(&self) -> object_store::Result<Arc<AwsCredential>> {
        let mut current = self.current.lock().await;
        let credential = match current.clone().filter(SigningCredential::is_valid) {
            Some(credential) => credential,
            None => {
                let fresh = self.fetch().await.map_err(|error| {
                    // The chain hides why a source failed. One that has answered may answer again.
                    let error = match current.is_some() {
                        true => error.with_kind(freshet_core::ErrorKind::Unavailable),
                        false => error,
                    };
                    object_store::Error::Generic { store: "S3", source: error.into() }
                })?;
                current.insert(fresh).clone()
            }
        };
        Ok(Arc::new(AwsCredential {
            key_id: credential.access_key_id,
            secret_key: credential.secret_access_key,
            token: credential.session_token,
        }))
    }
}

impl fmt::Debug for Credentials {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Credentials")
    }
}

/// The chain sees the environment through [`Secrets`], as everything else does.
#[derive(Debug)]
struct Environment(Secrets);

impl Env for Environment {
    fn var(&self, name: &str) -> Option<String> {
        self.0.get(name)
    }

    /// Secrets can't be listed, so this asks for the keys and for what the process has.
    fn vars(&self) -> HashMap<String, String> {
        let keys = ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"];
        let names = std::env::vars_os().filter_map(|(name, _)| name.into_string().ok());
        let names = names.chain(keys.map(String::from));
        names.filter_map(|name| self.var(&name).map(|value| (name, value))).collect()
    }

    fn home_dir(&self) -> Option<PathBuf> {
        self.var("HOME").map(PathBuf::from)
    }
}

#[derive(Debug)]
struct Http {
    /// Where calls to STS go instead of AWS.
    sts: Option<String>,
    /// Made on first use, since loading the root certificates is slow and keys need none.
    client: OnceCell<reqwest::Client>,
}

impl Http {
    async fn send(&self, request: http::Request<Bytes>) -> reqwest::Result<http::Response<Bytes>> {
        let client = self.client.get_or_try_init(|| async {
            let builder = reqwest::Client::builder().connect_timeout(Duration::from_secs(1));
            builder.timeout(Duration::from_secs(10)).build()
        });
        let sent = request.headers().clone();
        let reply = client.await?.execute(request.try_into()?).await?;
        let mut response = http::Response::new(Bytes::new());
        *response.status_mut() = reply.status();
        *response.headers_mut() = reply.headers().clone();
        *response.body_mut() = reply.bytes().await?;
        if let (false, Some((code, message))) =
            (response.status().is_success(), summarize(response.body(), &sent).split_once(": "))
        {
            let error = format!("<Error><Code>{code}</Code><Message>{message}</Message></Error>");
            *response.body_mut() = format!("<ErrorResponse>{error}</ErrorResponse>").into();
        }
        Ok(response)
    }
}

impl HttpSend for Http {
    async fn http_send(
        &self,
        mut request: http::Request<Bytes>,
    ) -> reqsign_core::Result<http::Response<Bytes>> {
        let is_for_sts = request.uri().host().is_some_and(|host| host.starts_with("sts."));
        if let Some(sts) = self.sts.as_deref().filter(|_| is_for_sts) {
            let path = request.uri().path_and_query().map_or("/", |it| it.as_str());
            *request.uri_mut() = format!("{}{path}", sts.trim_end_matches('/')).parse()?;
        }
        // A URL may hold a web identity token.
        self.send(request).await.map_err(|error| {
            reqsign_core::Error::unexpected(error.without_url().to_string()).set_retryable(true)
        })
    }
}
