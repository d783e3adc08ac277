//! Exchanges.

mod object;

mod buffers;

mod moves;

pub(crate) use buffers::{buffer_span, gpurdma_side};
pub(crate) use object::gpurdma_exchange;
