//! Streams.

use super::handle::handle_kind;
use crate::device::Stream;

/// An in-order queue of work on a device: a CUDA stream, or its like on the CPU.
pub struct gpurdma_stream;
handle_kind!(gpurdma_stream => Stream);
