//! How the owner of a storage keeps others off it, and learns that they still use it.

use std::ops::Range;
use std::sync::Arc;

use parking_lot::Mutex;

use super::Access;
use crate::error::{Result, bail};

/// What the owner of a storage lets others do with it. The text says why, in errors.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Gate {
    #[default]
    Open,
    ReadOnly(&'static str),
    Closed(&'static str),
}

#[derive(Default)]
pub(super) struct Keeper {
    pub gate: Gate,
    /// Bytes that are closed for good, and why.
    pub revoked: Vec<(Range<usize>, &'static str)>,
    readers: usize,
    writers: usize,
}

impl Keeper {
    pub fn check(&self, access: Access, bytes: &Range<usize>) -> Result<()> {
        let revoked = self.revoked.iter().find(|(gone, _)| gone.start < bytes.end && bytes.start < gone.end);
        match (revoked.map_or(self.gate, |&(_, why)| Gate::Closed(why)), access) {
            (Gate::Open, _) | (Gate::ReadOnly(_), Access::Read) => Ok(()),
            (Gate::ReadOnly(why), Access::Write) => {
                bail!(WrongState, "this memory cannot be written now: {why}")
            }
            (Gate::Closed(why), _) => bail!(WrongState, "this memory cannot be used now: {why}"),
        }
    }

    pub fn holds_against(&self, access: Access) -> usize {
        self.writers + if access == Access::Write { self.readers } else { 0 }
    }

    fn holds(&mut self, access: Access) -> &mut usize {
        if access == Access::Write { &mut self.writers } else { &mut self.readers }
    }
}

/// Work on a storage that no stream orders, such as a posted receive. The default holds nothing.
#[derive(Default)]
pub struct Hold(Option<(Arc<Mutex<Keeper>>, Access)>);

impl Hold {
    pub(super) fn new(keeper: &Arc<Mutex<Keeper>>, access: Access) -> Self {
        *keeper.lock().holds(access) += 1;
        Self(Some((Arc::clone(keeper), access)))
    }
}

impl Drop for Hold {
    #[inline]
    fn drop(&mut self) {
        if let Some((keeper, access)) = &self.0 {
            *keeper.lock().holds(*access) -= 1;
        }
    }
}
