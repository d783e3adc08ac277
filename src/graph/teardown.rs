//! Frees a graph without recursion, which a long chain would turn into a stack overflow, and without a large
//! allocation, since freeing is the cure for a full heap.

use smallvec::{Array, SmallVec};

const CHUNK: usize = 256;

/// `open` drops an owner, and gives what that alone was holding.
#[inline]
pub fn dismantle<A: Array>(mut owners: SmallVec<A>, open: impl Fn(A::Item) -> Option<SmallVec<A>>) {
    let (mut waiting, mut full_chunks) = (SmallVec::<[_; 8]>::new(), Vec::new());
    loop {
        while let Some(owner) = owners.pop() {
            let Some(inner) = open(owner) else { continue };
            let siblings = std::mem::replace(&mut owners, inner);
            if !siblings.is_empty() {
                full_chunks.extend((waiting.len() == CHUNK).then(|| std::mem::take(&mut waiting)));
                waiting.push(siblings);
            }
        }
        if waiting.is_empty() {
            waiting = full_chunks.pop().unwrap_or_default();
        }
        let Some(siblings) = waiting.pop() else { return };
        owners = siblings;
    }
}
