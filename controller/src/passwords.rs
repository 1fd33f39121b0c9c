//! Hashes and verifies passwords with Argon2id, on blocking threads.

use std::{ops::RangeInclusive, sync::Arc, time::Duration};

use argon2::{
    Argon2,
    password_hash::{PasswordHasher, PasswordVerifier, phc::PasswordHash},
};
use tokio::{sync::Semaphore, task::spawn_blocking, time::timeout};

pub(crate) const CHARS: RangeInclusive<usize> = 12..=256;
/// Each hash takes a core and 19 MiB.
const MAX_CONCURRENT: usize = 2;
const QUEUE_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Debug, thiserror::Error)]
pub(crate) enum PasswordError {
    #[error("a password must have {} to {} characters", CHARS.start(), CHARS.end())]
    Length,
    #[error("too many passwords are being checked; try again shortly")]
    Busy,
    #[error("the password cannot be hashed: {0}")]
    Failed(String),
}

pub(crate) struct Passwords(Arc<Semaphore>);

impl Default for Passwords {
    fn default() -> Self {
        Self(Arc::new(Semaphore::new(MAX_CONCURRENT)))
    }
}

impl Passwords {
    pub(crate) async fn hash(&self, password: String) -> Result<String, PasswordError> {
        if !CHARS.contains(&password.chars().count()) {
            return Err(PasswordError::Length);
        }
        let hashed = self.run(move || Argon2::default().hash_password(password.as_bytes())).await?;
        hashed.map(|hash| hash.to_string()).map_err(|error| PasswordError::Failed(error.to_string()))
    }

    /// Verifies a password. Without a `hash` it takes just as long, so that timing does not reveal who has an account.
    pub(crate) async fn matches(&self, password: String, hash: Option<String>) -> Result<bool, PasswordError> {
        self.run(move || match hash.and_then(|hash| PasswordHash::new(&hash).ok()) {
            Some(hash) => Argon2::default().verify_password(password.as_bytes(), &hash).is_ok(),
            None => {
                let _ = std::hint::black_box(Argon2::default().hash_password(password.as_bytes()));
                false
            }
        })
        .await
    }

    /// The permit moves into the blocking task, which keeps running if its caller is cancelled.
    async fn run<T: Send + 'static>(&self, work: impl FnOnce() -> T + Send + 'static) -> Result<T, PasswordError> {
        let permit = timeout(QUEUE_TIMEOUT, self.0.clone().acquire_owned()).await.map_err(|_| PasswordError::Busy)?;
        let done = spawn_blocking(move || {
            let _permit = permit;
            work()
        });
        done.await.map_err(|error| PasswordError::Failed(error.to_string()))
    }
}
