//! The one error type: a status that programs act on, and a message that people read.

use std::fmt::Display;

/// What kind of failure an [`Error`] is. `ffi::status` maps it to the C constants.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    InvalidArgument,
    InvalidHandle,
    Shape,
    WrongState,
    Unavailable,
    Unsupported,
    OutOfMemory,
    Limit,
    Timeout,
    QueueFull,
    PeerLost,
    Mismatch,
    Io,
    Format,
    Device,
    Network,
    Callback,
    Internal,
}

#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
struct ErrorDetails {
    status: Status,
    message: String,
}

/// Boxed, so that `Result<()>` fits a register on the hot paths.
#[derive(Clone, Debug, thiserror::Error)]
#[error(transparent)]
pub struct Error(Box<ErrorDetails>);

pub type Result<T> = std::result::Result<T, Error>;

/// Ends the message of a call that failed with `EMFILE`.
pub const EMFILE_REMEDY: &str = "; close some files or raise `ulimit -n`";

impl Error {
    #[cold]
    pub fn new(status: Status, message: impl Display) -> Self {
        Self(Box::new(ErrorDetails { status, message: message.to_string() }))
    }

    /// An operating system failure while doing `action`.
    #[cold]
    pub fn os(action: impl Display, cause: std::io::Error) -> Self {
        let (status, remedy) = match cause.raw_os_error() {
            Some(libc::ENOMEM) => (Status::OutOfMemory, ""),
            Some(libc::EMFILE) => (Status::Io, EMFILE_REMEDY),
            _ => (Status::Io, ""),
        };
        Self::new(status, format_args!("cannot {action}: {cause}{remedy}"))
    }

    /// [`Error::os`] for the `errno` that a libc call has just set.
    #[cold]
    pub fn errno(action: impl Display) -> Self {
        Self::os(action, std::io::Error::last_os_error())
    }

    pub fn status(&self) -> Status {
        self.0.status
    }

    /// The same failure, with what was being done put in front of its message.
    #[cold]
    #[must_use]
    pub fn context(mut self, doing: impl Display) -> Self {
        self.0.message = format!("{doing}: {}", self.0.message);
        self
    }
}

/// A module's own typed error, which knows its status and so converts with `?`.
pub trait Cause: std::error::Error {
    fn status(&self) -> Status;
}

impl<C: Cause> From<C> for Error {
    #[cold]
    fn from(cause: C) -> Self {
        Self::new(cause.status(), cause)
    }
}

/// Builds an [`Error`]: `error!(Timeout, "rank {rank} is silent")`.
macro_rules! error {
    ($status:ident, $($message:tt)+) => {
        $crate::error::Error::new($crate::error::Status::$status, format_args!($($message)+))
    };
}

/// Returns an [`Error`].
macro_rules! bail {
    ($($error:tt)+) => {
        return Err($crate::error::error!($($error)+))
    };
}

/// Returns an [`Error`] unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $($error:tt)+) => {
        if !$condition {
            $crate::error::bail!($($error)+);
        }
    };
}

pub(crate) use {bail, ensure, error};

/// Runs `work`, turning a panic into an internal error.
#[inline]
pub fn catch_panic<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    std::panic::catch_unwind(std::panic::AssertUnwindSafe(work))
        .unwrap_or_else(|payload| Err(from_panic(payload)))
}

#[cold]
fn from_panic(payload: Box<dyn std::any::Any + Send>) -> Error {
    let text = payload.downcast_ref::<String>().map(String::as_str);
    let text = text.or(payload.downcast_ref::<&str>().copied()).unwrap_or("no message");
    error!(Internal, "internal error, please report it: {text}")
}
