//! A device, a stream and the modes that tensor calls follow.

use std::sync::Arc;

use crate::device::{Device, Stream};
use crate::error::Result;
use crate::wait::Deadline;

pub struct Context {
    stream: Arc<Stream>,
    /// Why this device was picked.
    pub reason: String,
}

impl Context {
    pub fn new(stream: Arc<Stream>, reason: String) -> Arc<Self> {
        log::info!("a context uses {} ({}): {reason}", stream.device(), stream.device().name());
        Arc::new(Self { stream, reason })
    }

    pub fn stream(&self) -> &Arc<Stream> {
        &self.stream
    }

    pub fn device(&self) -> &'static Device {
        self.stream.device()
    }

    pub fn synchronize(&self, deadline: &Deadline) -> Result<()> {
        self.stream.synchronize(deadline)
    }
}
