//! Lets a form that is sent twice do its work once, and gives both senders the result.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use llmgw_tenancy::secret::Hash;
use parking_lot::Mutex;
use tokio::{sync::OnceCell, time::Instant};

/// Results expire quickly, since one may contain a new API key.
const KEPT_FOR: Duration = Duration::from_secs(60);
const MAX_KEPT: usize = 512;

struct Submission<T> {
    id: Hash,
    at: Instant,
    result: Arc<OnceCell<T>>,
}

/// The results of recent submissions, oldest first.
pub(crate) struct IdempotencyCache<T>(Mutex<VecDeque<Submission<T>>>);

impl<T> Default for IdempotencyCache<T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<T: Clone> IdempotencyCache<T> {
    /// Runs `work` once for each `id`, and returns the cached result to later callers. Errors are not cached. `id` must
    /// be derived from a secret of the sender's, so that nobody else can obtain the result.
    pub(crate) async fn once<E>(&self, id: Hash, work: impl Future<Output = Result<T, E>>) -> Result<T, E> {
        self.result_of(id).get_or_try_init(|| work).await.cloned()
    }

    fn result_of(&self, id: Hash) -> Arc<OnceCell<T>> {
        let mut kept = self.0.lock();
        kept.retain(|submission| submission.at.elapsed() < KEPT_FOR);
        if let Some(earlier) = kept.iter().find(|submission| submission.id == id) {
            return earlier.result.clone();
        }
        if kept.len() == MAX_KEPT {
            kept.pop_front();
        }
        let result = Arc::new(OnceCell::new());
        kept.push_back(Submission { id, at: Instant::now(), result: result.clone() });
        result
    }
}
