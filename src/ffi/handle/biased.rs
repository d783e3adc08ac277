//! Lookups for posting and polling, where counting a use would take a third of the call.

use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::{Borrowed, HandleKind, HandleSlot, KindInfo, LIVE, LOW_HALF, get, slot};
use crate::error::Result;

/// A use of a slot, which is counted unless it is that of the slot's favoured thread.
struct BiasedUse {
    slot: &'static HandleSlot,
    is_counted: bool,
}

impl BiasedUse {
    #[inline(always)]
    fn uncounted(id: u64, kind: &KindInfo) -> Option<Self> {
        let slot = slot((id & LOW_HALF) as usize).filter(|slot| id & LIVE != 0 && slot.bias.enter())?;
        let entered = Self { slot, is_counted: false };
        // The kind first: if the state still matches after that, it was this handle's.
        let matches = std::ptr::eq(slot.kind.load(Ordering::Acquire), kind)
            && (slot.state.load(Ordering::SeqCst) ^ id) & !LOW_HALF == 0;
        matches.then_some(entered)
    }
}

impl Drop for BiasedUse {
    #[inline(always)]
    fn drop(&mut self) {
        if self.is_counted || self.slot.bias.leave() {
            self.slot.end_use();
        }
    }
}

/// [`get`] that spares the first thread to call it the counting, for as long as the slot lives.
#[inline(always)]
pub(crate) fn get_biased<K: HandleKind>(handle: *const K) -> Result<impl Deref<Target = Arc<K::Object>>> {
    const { assert!(K::IS_BIASED) };
    let in_use = match BiasedUse::uncounted(handle as u64, K::info()) {
        Some(in_use) => in_use,
        None => {
            let slot = ManuallyDrop::new(get(handle)?).in_use.0;
            slot.bias.claim();
            BiasedUse { slot, is_counted: true }
        }
    };
    // SAFETY: its kind is `K`, and a destroy of such a kind leaves the slot in use until the favoured thread has left.
    Ok(Borrowed { object: unsafe { in_use.slot.object() }, in_use })
}

#[cfg(test)]
mod tests {
    use super::super::{destroy, handle_kind, insert};
    use super::*;
    use crate::sync::wait::Deadline;

    struct hot;
    handle_kind!(hot => Arc<u32>, biased: true);

    #[test]
    fn an_object_outlives_a_destroy_during_a_biased_call() {
        for is_destroyed_elsewhere in [false, true] {
            let witness = Arc::new(1);
            let id = insert::<hot>(Arc::clone(&witness)).unwrap() as usize;
            drop(get_biased(id as *const hot).unwrap());
            let (outer, nested) =
                (get_biased(id as *const hot).unwrap(), get_biased(id as *const hot).unwrap());
            drop(nested);
            let end = move || destroy(id as *const hot).unwrap();
            if is_destroyed_elsewhere {
                std::thread::spawn(end).join().unwrap()
            } else {
                end()
            }
            assert!(get_biased(id as *const hot).is_err());
            assert_eq!(Arc::strong_count(&witness), 2);
            drop(outer);
            assert_eq!(Arc::strong_count(&witness), 1);
        }
    }

    #[test]
    fn a_destroy_that_races_with_biased_calls_frees_the_object_once_and_after_them() {
        let (sender, handles) = std::sync::mpsc::sync_channel::<(usize, Arc<u32>)>(0);
        std::thread::scope(|scope| {
            scope.spawn(move || {
                for (id, witness) in handles {
                    while let Ok(_in_use) = get_biased(id as *const hot) {
                        assert!(Arc::strong_count(&witness) > 1);
                    }
                    let is_freed = Deadline::after(std::time::Duration::from_secs(60))
                        .poll(|| Ok(Arc::strong_count(&witness) == 1));
                    assert!(is_freed.unwrap());
                }
            });
            for round in 0..2000 {
                let witness = Arc::new(round);
                let handle = insert::<hot>(Arc::clone(&witness)).unwrap();
                sender.send((handle as usize, witness)).unwrap();
                (0..round).for_each(|_| std::hint::spin_loop());
                destroy(handle).unwrap();
            }
            drop(sender);
        });
    }
}
