//! Runs one planned kernel on a device.

pub mod cpu;
