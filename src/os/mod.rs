//! The process's own resources: descriptors, pages, the heap, and what a fork inherits.

pub mod descriptor;
pub mod fork;
pub mod limits;
pub mod mappings;
pub mod pages;
pub mod reserve;
