//! Shared memory of calls that broke off, which is kept until no peer can be reading it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::device::Storage;
use crate::group::control::Member;

/// Each with the peers that may still be using it.
static ABANDONED: Mutex<Vec<(Arc<Storage>, Vec<Member>)>> = Mutex::new(Vec::new());
/// When that memory was last found in use, and how long until the next look.
static LAST_LOOK: Mutex<Option<(Instant, Duration)>> = Mutex::new(None);

pub fn abandon(memory: Arc<Storage>, users: Vec<Member>) {
    ABANDONED.lock().push((memory, users));
    *LAST_LOOK.lock() = Some((Instant::now(), Duration::from_millis(10)));
}

/// Frees the abandoned memory whose users have all died or destroyed their group.
pub fn release_abandoned() {
    let mut abandoned = std::mem::take(&mut *ABANDONED.lock());
    abandoned.iter_mut().for_each(|(_, readers)| readers.retain(|reader| !reader.has_closed_its_group()));
    ABANDONED.lock().extend(abandoned.into_iter().filter(|(_, readers)| !readers.is_empty()));
}

/// For what was still in use when its group was destroyed. The pauses double, since each look takes connections.
pub(super) fn release_abandoned_if_due() {
    let Some((_, pause)) = LAST_LOOK.lock().take_if(|(last, pause)| last.elapsed() > *pause) else { return };
    release_abandoned();
    if !ABANDONED.lock().is_empty() {
        LAST_LOOK.lock().get_or_insert((Instant::now(), 2 * pause));
    }
}
