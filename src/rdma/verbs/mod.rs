//! Queue pairs on an RDMA card.

use super::{Attributes, provider};
use crate::error::{Result, bail};

pub struct Card {
    pub name: String,
}
impl Card {
    pub fn closeness(&self, _: &std::path::Path) -> usize {
        0
    }
}
pub fn place_of_gpu(_: &crate::device::cuda::Gpu) -> Option<std::path::PathBuf> {
    None
}
pub fn cards() -> Result<Vec<Card>> {
    bail!(Unavailable, "this build has no verbs provider")
}
pub fn open(_: &str) -> Result<Box<dyn provider::Nic>> {
    bail!(Unavailable, "this build has no verbs provider")
}
pub unsafe fn attributes_from_raw(_: *const std::ffi::c_void, _: u32) -> Result<Attributes> {
    bail!(Unavailable, "this build has no verbs provider")
}
