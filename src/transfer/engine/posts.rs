//! The transfers that were posted while another thread had the engine's lock.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Instant;

use parking_lot::Mutex;

use super::ProgressEngine;
use crate::transfer::peer::{PeerRecord, RemoteRecord, TransferJob};

struct QueuedPost {
    job: TransferJob,
    peer: Arc<PeerRecord>,
    remote: Arc<RemoteRecord>,
}

#[derive(Default)]
pub struct PostQueue {
    posts: Mutex<Vec<QueuedPost>>,
    /// It changes under the lock of `posts`.
    has_any: AtomicBool,
}

impl PostQueue {
    #[inline]
    pub fn is_empty(&self) -> bool {
        !self.has_any.load(SeqCst)
    }

    /// Returns whether the queue was empty, so that nobody has been told of it.
    pub fn push(&self, job: TransferJob, peer: &Arc<PeerRecord>, remote: &Arc<RemoteRecord>) -> bool {
        let mut posts = self.posts.lock();
        posts.push(QueuedPost { job, peer: Arc::clone(peer), remote: Arc::clone(remote) });
        !self.has_any.swap(true, SeqCst)
    }

    /// Returns whether there were any. They start in later passes, each of which does a bounded amount of work.
    #[inline]
    pub fn drain_into(&self, engine: &mut ProgressEngine) -> bool {
        let has_any = !self.is_empty();
        if has_any {
            self.move_all(engine);
        }
        has_any
    }

    #[cold]
    fn move_all(&self, engine: &mut ProgressEngine) {
        let mut locked = self.posts.lock();
        let posts = std::mem::take(&mut *locked);
        self.has_any.store(false, SeqCst);
        drop(locked);
        engine.resources.now = Instant::now();
        posts.into_iter().for_each(|post| engine.post(post.job, &post.peer, &post.remote, false));
    }
}
