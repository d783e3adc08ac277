//! The process's own resources: descriptors, pages, the heap, and what a fork inherits.

mod allocator;
pub mod descriptor;
pub mod fork;
pub mod pages;
pub mod reserve;
mod spare_slots;
