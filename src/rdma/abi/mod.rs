//! The structs and constants that C callers and the providers share, so that work requests and
//! completions pass between them untranslated. Constants that libibverbs has keep its values.
//!
//! The `///` comments here become the header's.
#![allow(non_camel_case_types)]
#![allow(dead_code, reason = "some constants are only for C")]

mod nic;

mod memory;

mod work;

mod attributes;

mod queues;

pub use {attributes::*, memory::*, nic::*, queues::*, work::*};
