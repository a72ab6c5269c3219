//! OpenID Connect: the code flow with PKCE, and tokens that a program brings.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use freshet_core::{Error, Result, Secret, Secrets};
use jsonwebtoken::errors::ErrorKind;
use jsonwebtoken::jwk::{Jwk, PublicKeyUse};
use jsonwebtoken::{AlgorithmFamily, DecodingKey, Validation};
use reqwest::StatusCode;
use schemars::JsonSchema;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};
use tokio::sync::{Mutex, OnceCell};
use url::{Url, form_urlencoded};

use crate::reach::Reach;
use crate::visits::{Visit, hash};
use crate::{CLOCK_SKEW, Vouched, named_secret, refused};

/// A token with an unknown key has the keys fetched anew, this often at most.
const KEYS_REST: Duration = Duration::from_secs(5);

#[derive(Deserialize, JsonSchema)]
pub(crate) struct OidcOptions {
    /// Its URL, exactly as its tokens have it. All else is discovered from there.
    issuer: String,
    /// Freshet's id there.
    client_id: String,
    /// Its secret, as `${NAME}`. A public client has none.
    client_secret: Option<Secret>,
    /// Where browsers reach this server, like `https://freshet.example.com`.
    base_url: String,
    /// What is asked for, with spaces between. By default `openid profile email`.
    scopes: Option<String>,
    /// The claim that has the user's name. By default `preferred_username`.
    username_claim: Option<String>,
    /// The claim that has the groups, with dots if it is nested. By default `groups`.
    groups_claim: Option<String>,
    /// Lets programs exchange its tokens that are for this audience.
    audience: Option<String>,
}

pub struct Oidc {
    options: OidcOptions,
    reach: Reach,
    secret: Option<String>,
    pub(crate) callback: String,
    discovered: OnceCell<Discovered>,
    keys: Mutex<Option<(Instant, Arc<[Jwk]>)>>,
}

#[derive(Deserialize)]
struct Discovered {
    issuer: String,
    authorization_endpoint: String,
    token_endpoint: String,
    jwks_uri: String,
    userinfo_endpoint: Option<String>,
    token_endpoint_auth_methods_supported: Option<Vec<String>>,
    #[serde(default)]
    authorization_response_iss_parameter_supported: bool,
}

#[derive(Deserialize)]
struct Granted {
    id_token: String,
    access_token: String,
}

type Claims = Map<String, Value>;

fn parse<T: DeserializeOwned>(what: &str, body: &[u8]) -> Result<T> {
    // serde's words may quote a token.
    serde_json::from_slice(body).map_err(|it| {
        Error::failed(format!(
            "{what} is not what OpenID Connect prescribes, at column {}",
            it.column()
        ))
    })
}

fn claim<'a>(claims: &'a Claims, name: &str) -> Option<&'a Value> {
    let mut path = name.split('.');
    claims.get(name).or_else(|| {
        let first = claims.get(path.next()?)?;
        path.try_fold(first, |it, key| it.get(key))
    })
}

impl Oidc {
    pub(crate) fn new(
        options: OidcOptions,
        reach: Reach,
        secrets: &Secrets,
        path: &str,
    ) -> Result<Self> {
        reach.web("option `issuer`", &options.issuer)?;
        if options.scopes.as_ref().is_some_and(|it| !it.split(' ').any(|it| it == "openid")) {
            return Err(Error::invalid("option `scopes` must have `openid`"));
        }
        let secret = named_secret("client_secret", options.client_secret.as_ref(), secrets)?;
        let callback = reach.home(&options.base_url, path)? + "/callback";
        Ok(Self {
            options,
            reach,
            secret,
            callback,
            discovered: OnceCell::new(),
            keys: Mutex::default(),
        })
    }

    pub(crate) async fn check(&self) -> Result<()> {
        self.keys(None).await.map(drop)
    }

    async fn discovered(&self) -> Result<&Discovered> {
        let issuer = &self.options.issuer;
        let discover = || async {
            let url = format!("{}/.well-known/openid-configuration", issuer.trim_end_matches('/'));
            match parse::<Discovered>(
                &url,
                &self.reach.get(&self.reach.web("the issuer", &url)?).await?,
            )? {
                found if found.issuer == *issuer => Ok(found),
                found => Err(Error::failed(format!(
                    "option `issuer` is {issuer}, but the provider calls itself {:.200}",
                    found.issuer
                ))),
            }
        };
        self.discovered.get_or_try_init(discover).await
    }

    fn endpoint(&self, url: &str) -> Result<Url> {
        self.reach.web(&format!("the provider's {url:.200}"), url).map_err(Error::failed)
    }

    /// Those that sign. A key of a kind that the library lacks spoils no other.
    async fn keys(&self, wanted: Option<&str>) -> Result<Arc<[Jwk]>> {
        let url = self.endpoint(&self.discovered().await?.jwks_uri)?;
        let has_it = |keys: &[Jwk]| {
            wanted.is_none() || keys.iter().any(|it| it.common.key_id.as_deref() == wanted)
        };
        if let Some((_, keys)) =
            self.keys.lock().await.as_ref().filter(|it| has_it(&it.1) || it.0.elapsed() < KEYS_REST)
        {
            return Ok(keys.clone());
        }
        let set = parse::<Value>(url.as_str(), &self.reach.get(&url).await?)?;
        let keys =
            set["keys"].as_array().into_iter().flatten().filter_map(|it| Jwk::deserialize(it).ok());
        let keys =
            keys.filter(|it| it.common.public_key_use != Some(PublicKeyUse::Encryption)).collect();
        Ok(self.keys.lock().await.insert((Instant::now(), keys)).1.clone())
    }

    pub(crate) async fn begin(&self, visit: &Visit) -> Result<String> {
        let mut url = self.endpoint(&self.discovered().await?.authorization_endpoint)?;
        url.query_pairs_mut().extend_pairs([
            ("response_type", "code"),
            ("client_id", &self.options.client_id),
            ("redirect_uri", &self.callback),
            ("scope", self.options.scopes.as_deref().unwrap_or("openid profile email")),
            ("state", &visit.state),
            ("nonce", &visit.nonce),
            ("code_challenge", &hash(&visit.verifier)),
            ("code_challenge_method", "S256"),
        ]);
        Ok(url.into())
    }

    pub(crate) async fn end(
        &self,
        visit: &Visit,
        fields: &HashMap<String, String>,
    ) -> Result<Vouched> {
        let (found, client) = (self.discovered().await?, &self.options.client_id);
        if fields
            .get("iss")
            .map_or(found.authorization_response_iss_parameter_supported, |it| *it != found.issuer)
        {
            return Err(refused("the answer is not this provider's"));
        }
        let Some(code) = fields.get("code") else {
            let said =
                ["error", "error_description"].map(|it| fields.get(it).map_or("", String::as_str));
            return Err(refused(format!("the provider says: {}", said.join(" ").trim())));
        };
        let granted = self.redeem(found, code, visit).await?;
        let mut claims = self.verify(&granted.id_token, client).await?;
        if claims.get("nonce").is_none_or(|it| *it != *visit.nonce) {
            return Err(refused("the token is of another sign-in"));
        }
        let has_others = claims["aud"].as_array().is_some_and(|it| it.len() > 1);
        if claims.get("azp").map_or(has_others, |it| *it != **client) {
            return Err(refused("the token is for another client"));
        }
        let is_lacking = [self.username_claim(), self.groups_claim()]
            .iter()
            .any(|it| claim(&claims, it).is_none());
        if let Some(url) = found.userinfo_endpoint.as_ref().filter(|_| is_lacking) {
            let request =
                self.reach.http.get(self.endpoint(url)?).bearer_auth(&granted.access_token);
            let more = match self.reach.send(request).await? {
                (StatusCode::OK, body) => parse::<Claims>(url, &body)?,
                (status, _) => return Err(Error::failed(format!("{url} answers {status}"))),
            };
            if more.get("sub") != claims.get("sub") {
                return Err(refused("the provider's user info is of another user"));
            }
            claims = more.into_iter().chain(claims).collect();
        }
        self.vouched(&claims)
    }

    async fn redeem(&self, found: &Discovered, code: &str, visit: &Visit) -> Result<Granted> {
        let (client, url) = (&self.options.client_id, self.endpoint(&found.token_endpoint)?);
        let mut form = vec![
            ("grant_type", "authorization_code"),
            ("code", code),
            ("redirect_uri", &self.callback),
            ("code_verifier", &visit.verifier),
        ];
        let takes_basic = found
            .token_endpoint_auth_methods_supported
            .as_ref()
            .is_none_or(|it| it.iter().any(|it| it == "client_secret_basic"));
        let (mut request, encoded) = (self.reach.http.post(url.clone()), |it: &str| {
            String::from_iter(form_urlencoded::byte_serialize(it.as_bytes()))
        });
        match &self.secret {
            Some(secret) if takes_basic => {
                request = request.basic_auth(encoded(client), Some(encoded(secret)))
            }
            secret => form.extend(
                [("client_id", client.as_str())]
                    .into_iter()
                    .chain(secret.as_deref().map(|it| ("client_secret", it))),
            ),
        }
        let (status, body) = self.reach.send(request.form(&form)).await?;
        match parse::<Value>(url.as_str(), &body).unwrap_or_default()["error"].as_str() {
            _ if status == StatusCode::OK => parse(url.as_str(), &body),
            Some("invalid_grant") => Err(refused("the provider doesn't take its code")),
            error => Err(Error::failed(format!(
                "{url} answers {status} {:.100}",
                error.unwrap_or_default()
            ))),
        }
    }

    /// Gives the second in which it was issued too.
    pub(crate) async fn take(&self, token: &str) -> Result<(Vouched, u64)> {
        let audience =
            self.options.audience.as_ref().ok_or_else(|| {
                refused("this provider has no `audience`, so it exchanges no tokens")
            })?;
        let claims = self.verify(token, audience).await?;
        let issued_at = claims
            .get("iat")
            .and_then(Value::as_f64)
            .ok_or_else(|| refused("the token lacks `iat`"))?;
        Ok((self.vouched(&claims)?, issued_at as u64))
    }

    async fn verify(&self, token: &str, audience: &str) -> Result<Claims> {
        let header = jsonwebtoken::decode_header(token)
            .ok()
            .filter(|it| it.alg.family() != AlgorithmFamily::Hmac && it.crit.is_none());
        let header =
            header.ok_or_else(|| refused("the token is no JWT that a public key has signed"))?;
        let mut rules = Validation::new(header.alg);
        rules.set_audience(&[audience]);
        rules.set_issuer(&[&self.options.issuer]);
        rules.set_required_spec_claims(&["exp", "iss", "aud", "sub"]);
        (rules.leeway, rules.validate_nbf) = (CLOCK_SKEW, true);
        let keys = self.keys(header.kid.as_deref()).await?;
        let named = keys.iter().filter(|it| header.kid.is_none() || it.common.key_id == header.kid);
        for key in named
            .filter_map(|it| DecodingKey::from_jwk(it).ok())
            .filter(|it| it.family() == header.alg.family())
        {
            return Err(refused(
                match jsonwebtoken::decode::<Claims>(token, &key, &rules)
                    .map_err(|it| it.into_kind())
                {
                    Ok(found) => return Ok(found.claims),
                    Err(ErrorKind::ExpiredSignature) => "the token has expired".into(),
                    Err(ErrorKind::ImmatureSignature) => "the token is not valid yet".into(),
                    Err(ErrorKind::InvalidAudience) => "the token is for another audience".into(),
                    Err(ErrorKind::InvalidIssuer) => "the token is of another issuer".into(),
                    Err(ErrorKind::MissingRequiredClaim(name)) => {
                        format!("the token lacks `{name}`")
                    }
                    Err(_) => continue,
                },
            ));
        }
        Err(refused("the token's signature is not the provider's"))
    }

    fn username_claim(&self) -> &str {
        self.options.username_claim.as_deref().unwrap_or("preferred_username")
    }

    fn groups_claim(&self) -> &str {
        self.options.groups_claim.as_deref().unwrap_or("groups")
    }

    fn vouched(&self, claims: &Claims) -> Result<Vouched> {
        let text = |name: &str| {
            claim(claims, name)
                .and_then(Value::as_str)
                .ok_or_else(|| refused(format!("the provider gives no `{name}`")))
        };
        if self.username_claim() == "email"
            && claims.get("email_verified").is_some_and(|it| it == false || it == "false")
        {
            return Err(refused("the provider has not verified the email address"));
        }
        // Entra ID does so past 200 groups. To take that for none would drop their denials too.
        if claim(claims, self.groups_claim()).is_none()
            && claims.get("_claim_names").is_some_and(|it| it.get(self.groups_claim()).is_some())
        {
            return Err(refused(
                "the provider only points to the user's groups; have it send just those that are assigned to this application",
            ));
        }
        let groups = claim(claims, self.groups_claim())
            .into_iter()
            .flat_map(|it| it.as_array().map_or(std::slice::from_ref(it), Vec::as_slice));
        Ok(Vouched {
            id: format!("{} {}", self.options.issuer, text("sub")?),
            name: text(self.username_claim())?.into(),
            groups: groups.filter_map(|it| Some(it.as_str()?.into())).collect(),
            until: None,
        })
    }
}
