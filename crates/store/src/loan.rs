//! Credentials that someone else hands out, and renews.

use std::fmt;
use std::sync::Arc;

use async_trait::async_trait;
use freshet_core::{Error, Result};
use object_store::CredentialProvider;
use object_store::aws::{AwsCredential, AwsCredentialProvider};
use object_store::azure::{AzureCredential, AzureCredentialProvider};
use object_store::gcp::{GcpCredential, GcpCredentialProvider};

use crate::access::fit_for_header;

#[derive(Clone)]
pub enum Loan {
    Aws {
        key_id: String,
        secret: String,
        token: Option<String>,
    },
    /// An OAuth2 access token.
    Google(String),
    /// A shared access signature.
    Azure(String),
}

#[async_trait]
pub trait Lender: Send + Sync {
    /// One that is valid now. It is asked for before each request.
    async fn loan(&self) -> Result<Loan>;
}

/// A lender, and where its credentials are good.
#[derive(Clone)]
pub struct Lent {
    pub lender: Arc<dyn Lender>,
    pub endpoint: Option<String>,
    pub region: Option<String>,
}

impl Lent {
    pub(crate) fn aws(&self) -> AwsCredentialProvider {
        Arc::new(Borrower(self.lender.clone(), |loan| match loan {
            Loan::Aws { key_id, secret, token } => Ok(AwsCredential {
                key_id: fit_for_header(key_id)?,
                secret_key: secret,
                token: token.map(fit_for_header).transpose()?,
            }),
            _ => Err(of_another_cloud()),
        }))
    }

    pub(crate) fn google(&self) -> GcpCredentialProvider {
        Arc::new(Borrower(self.lender.clone(), |loan| match loan {
            Loan::Google(token) => Ok(GcpCredential { bearer: fit_for_header(token)? }),
            _ => Err(of_another_cloud()),
        }))
    }

    pub(crate) fn azure(&self) -> AzureCredentialProvider {
        Arc::new(Borrower(self.lender.clone(), |loan| match loan {
            Loan::Azure(token) => Ok(AzureCredential::SASToken(crate::azure::pairs(&token))),
            _ => Err(of_another_cloud()),
        }))
    }
}

fn of_another_cloud() -> Error {
    Error::failed("the vended credentials are for another cloud")
}

struct Borrower<T>(Arc<dyn Lender>, fn(Loan) -> Result<T>);

#[async_trait]
impl<T: Send + Sync> CredentialProvider for Borrower<T> {
    type Credential = T;

    async fn get_credential(&self) -> object_store::Result<Arc<T>> {
        let credential = self.0.loan().await.and_then(self.1).map(Arc::new);
        credential.map_err(|it| object_store::Error::Generic { store: "vended", source: it.into() })
    }
}

impl<T> fmt::Debug for Borrower<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Borrower")
    }
}
