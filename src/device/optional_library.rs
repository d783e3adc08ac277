//! A library that is loaded when it is first needed.

use std::sync::OnceLock;

use super::heap;
use crate::error::{Error, Result};

pub struct OptionalLibrary<T> {
    name: &'static str,
    bytes: usize,
    loaded: OnceLock<Result<T>>,
}

impl<T> OptionalLibrary<T> {
    /// `bytes` is the most that its code and its initialisers take.
    pub const fn new(name: &'static str, bytes: usize) -> Self {
        Self { name, bytes, loaded: OnceLock::new() }
    }

    /// What `load` gives is kept, so it runs only when there is room. With less, the library would count as missing
    /// for good, or its initialisers would abort.
    pub fn get_or_load(&self, load: impl FnOnce() -> Result<T>) -> Result<&T> {
        if self.loaded.get().is_none() {
            heap::check_free(self.bytes, self.name)?;
        }
        self.loaded.get_or_init(load).as_ref().map_err(Error::clone)
    }
}
