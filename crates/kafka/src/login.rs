//! What comes before a client is let in: asking for versions, and SASL's PLAIN mechanism.

use std::sync::Arc;

use bytes::Bytes;
use freshet_core::{Error, Result};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::{
    ApiKey, SaslAuthenticateRequest, SaslAuthenticateResponse, SaslHandshakeRequest,
    SaslHandshakeResponse,
};

use crate::apis::Request;
use crate::{Broker, Client, text};

const PLAIN: &str = "PLAIN";

pub struct Login<'a> {
    client: &'a Client,
    broker: Result<Arc<dyn Broker>>,
    /// The version of the handshake, while its token is awaited. After version 0, that comes as a bare frame.
    handshake: Option<i16>,
}

pub enum Step {
    Request(Request, Arc<dyn Broker>),
    Answer(Option<Bytes>),
    /// The last answer, and why it is.
    Refusal(Option<Bytes>, Error),
}

impl<'a> Login<'a> {
    pub fn new(client: &'a Client) -> Self {
        Self { client, broker: (client.admit)(None), handshake: None }
    }

    pub fn is_done(&self) -> bool {
        self.broker.is_ok()
    }

    pub fn take(&mut self, frame: Bytes) -> Result<Step> {
        if self.handshake.take_if(|it| *it == 0).is_some() {
            return self.prove(&frame).map(|()| Step::Answer(Some(Bytes::from_static(&[0; 4]))));
        }
        let mut request = Request::read(frame)?;
        let (answer, outcome) = match request.api {
            ApiKey::ApiVersions => (request.versions()?, Ok(())),
            ApiKey::SaslHandshake => {
                let is_plain = *request.decode::<SaslHandshakeRequest>()?.mechanism == *PLAIN;
                self.handshake = Some(request.version());
                let code =
                    if is_plain { 0 } else { ResponseError::UnsupportedSaslMechanism.code() };
                let response = SaslHandshakeResponse::default()
                    .with_error_code(code)
                    .with_mechanisms(vec![PLAIN.into()]);
                (
                    request.respond(&response)?,
                    is_plain
                        .then_some(())
                        .ok_or_else(|| Error::invalid("the only SASL mechanism is PLAIN")),
                )
            }
            ApiKey::SaslAuthenticate => {
                let token = request.decode::<SaslAuthenticateRequest>()?.auth_bytes;
                let (code, outcome) = match self.handshake.take() {
                    Some(_) => (ResponseError::SaslAuthenticationFailed, self.prove(&token)),
                    None => (
                        ResponseError::IllegalSaslState,
                        Err(Error::invalid("SASL begins with a handshake")),
                    ),
                };
                let response = SaslAuthenticateResponse::default()
                    .with_error_code(outcome.as_ref().map_or(code.code(), |()| 0))
                    .with_error_message(outcome.as_ref().err().map(text));
                (request.respond(&response)?, outcome)
            }
            _ => {
                return Ok(Step::Request(
                    request,
                    self.broker.clone().map_err(|it| it.context("it used no SASL"))?,
                ));
            }
        };
        Ok(match outcome {
            Ok(()) => Step::Answer(answer),
            Err(error) => Step::Refusal(answer, error),
        })
    }

    /// A token is whom to act as, the user and the password, with NULs between them (RFC 4616).
    fn prove(&mut self, token: &[u8]) -> Result<()> {
        let parts = Vec::from_iter(str::from_utf8(token).unwrap_or_default().splitn(4, '\0'));
        self.broker = match parts[..] {
            [role, user, password] if role.is_empty() || role == user => {
                (self.client.admit)(Some((user, password)))
            }
            _ => Err(Error::invalid("the SASL token is malformed")),
        };
        self.broker.clone().map(drop)
    }
}
