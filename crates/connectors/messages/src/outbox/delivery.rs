//! Gets letters to their target, through outages and past those that it refuses.

use std::sync::Arc;
use std::time::{Duration, Instant};

use backon::BackoffBuilder;
use base64::prelude::{BASE64_STANDARD, Engine};
use freshet_core::retry::backoff;
use freshet_core::sink::Changes;
use freshet_core::{Error, ErrorKind, Result};
use freshet_formats::payload;
use freshet_log::{Records, RecordsBuilder};
use serde::{Deserialize, Serialize};

use super::{Batch, Destination, Limits, Link, Verdict};
use crate::Letter;
use crate::shelved::Tenure;

/// A link that has been unused for longer is made anew, so that none needs keeping alive.
const MAX_IDLE: Duration = Duration::from_secs(20);

#[derive(Serialize, Deserialize)]
pub struct Refusal {
    /// The letter, packed, in Base64.
    letter: String,
    pub error: String,
}

impl Refusal {
    fn new(letter: &Letter, error: String) -> Self {
        let mut packed = RecordsBuilder::default();
        packed.push(letter.offset, 0, letter.key, letter.value, &[]);
        Self { letter: BASE64_STANDARD.encode(packed.finish()), error }
    }

    pub fn letter(&self) -> Records {
        Records::packed(BASE64_STANDARD.decode(&self.letter).unwrap_or_default().into())
    }

    pub fn payload(&self) -> String {
        payload(
            self.letter().iter().flatten().find_map(|it| it.value.or(it.key)).unwrap_or_default(),
        )
    }
}

pub struct Sender {
    to: Arc<dyn Destination>,
    identity: String,
    pub changes: Changes,
    link: Option<(Box<dyn Link>, Instant)>,
    /// How often it tries again.
    pub patience: usize,
    /// If given, how often it does before it takes a failure for a refusal.
    max_retries: Option<usize>,
    /// Is told whether the target is down, after each attempt.
    pub observe: Box<dyn Fn(bool) + Send>,
    /// Is checked before it tries again.
    pub tenure: Option<Tenure>,
}

/// How many letters the next batch has.
pub fn batch_length(letters: &[Letter], limits: Limits) -> usize {
    let mut bytes = 0;
    let fits = |letter: &&Letter| {
        bytes += letter.key.map_or(0, <[u8]>::len) + letter.value.map_or(0, <[u8]>::len);
        bytes <= limits.bytes
    };
    letters.iter().take(limits.letters).take_while(fits).count().max(1)
}

impl Sender {
    pub fn new(
        to: Arc<dyn Destination>,
        identity: String,
        changes: Changes,
        max_retries: Option<usize>,
    ) -> Self {
        Self {
            to,
            identity,
            changes,
            link: None,
            patience: max_retries.unwrap_or(4),
            max_retries,
            observe: Box::new(drop),
            tenure: None,
        }
    }

    pub async fn connect(&mut self) -> Result<&mut dyn Link> {
        let link = match self.link.take().filter(|it| it.1.elapsed() < MAX_IDLE) {
            Some((link, _)) => link,
            None => self.to.connect(&self.identity, &self.changes).await.map_err(|it| match it
                .kind()
            {
                ErrorKind::Data => it.with_kind(ErrorKind::Failed),
                _ => it,
            })?,
        };
        Ok(self.link.insert((link, Instant::now())).0.as_mut())
    }

    /// Sends one batch of a parcel.
    pub async fn send(&mut self, parcel: &str, letters: &[Letter<'_>]) -> Result<Vec<Refusal>> {
        let (mut refusals, mut stack, mut failures) = (Vec::new(), vec![letters.to_vec()], 0);
        let mut refuse = |letter: &Letter, error| refusals.push(Refusal::new(letter, error));
        while let Some(mut letters) = stack.pop() {
            let sent =
                async { self.connect().await?.send(&Batch { parcel, letters: &letters }).await }
                    .await;
            let error = match sent {
                Ok(mut verdicts) => {
                    let (all, mut why) = (std::mem::take(&mut letters), None);
                    verdicts.sort_by_key(|it| it.0);
                    for (letter, verdict) in
                        verdicts.into_iter().filter_map(|it| Some((all.get(it.0)?, it.1)))
                    {
                        match verdict {
                            Verdict::Refused(error) => refuse(letter, error),
                            Verdict::Later(error) => {
                                letters.push(*letter);
                                why = Some(Error::unavailable(error));
                            }
                        }
                    }
                    failures = if letters.len() < all.len() { 0 } else { failures };
                    why
                }
                Err(error) => {
                    self.link.take_if(|_| error.kind() != ErrorKind::Data);
                    Some(error)
                }
            };
            (self.observe)(error.as_ref().is_some_and(|it| it.kind() != ErrorKind::Data));
            let Some(error) = error else { continue };
            let is_spent = error.kind() == ErrorKind::Unavailable
                && self.max_retries.is_some_and(|it| failures >= it);
            if error.kind() == ErrorKind::Data || is_spent {
                match &letters[..] {
                    [only] => refuse(only, error.to_string()),
                    _ => stack.extend([letters.split_off(letters.len() / 2), letters]),
                }
                failures = 0;
                continue;
            }
            if error.kind() != ErrorKind::Unavailable || failures >= self.patience {
                return Err(error.context(self.to.describe()));
            }
            let delay = backoff(usize::MAX).build().nth(failures.min(6)).unwrap_or_default();
            let delay = delay.max(self.to.pause());
            tracing::warn!(%error, ?delay, "could not write {}; trying again", self.to.describe());
            tokio::time::sleep(delay).await;
            if let Some(tenure) = &self.tenure {
                tenure.check().await?;
            }
            failures += 1;
            stack.push(letters);
        }
        Ok(refusals)
    }
}
