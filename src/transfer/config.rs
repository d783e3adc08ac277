//! What an endpoint is made with.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::device::Device;
use crate::error::Result;
use crate::rdma::Attributes;
use crate::settings;

/// What carries the data between two endpoints. The values are those of the C constants.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Transport {
    Shm = 1,
    Verbs = 2,
    Libfabric = 3,
}

impl Transport {
    /// The best first.
    pub const ALL: [Self; 3] = [Self::Shm, Self::Verbs, Self::Libfabric];

    pub fn name(self) -> &'static str {
        ["shm", "verbs", "libfabric"][self as usize - 1]
    }

    /// `None` is auto.
    pub fn from_environment() -> Result<Option<Self>> {
        let [shm, verbs, libfabric] = Self::ALL.map(|transport| (transport.name(), Some(transport)));
        Ok(settings::choice("GPURDMA_TRANSPORT", &[("auto", None), shm, verbs, libfabric])?.flatten())
    }
}

/// What is left open is taken from the environment, or else picked.
#[derive(Clone, Default)]
pub struct Config {
    pub name: String,
    pub transport: Option<Transport>,
    /// The interface, host name or IP address to listen on, in place of all.
    pub listen: Option<String>,
    pub port: u16,
    /// Whoever knows it can ask for the address.
    pub token: Option<String>,
    /// RDMA cards, with commas between them.
    pub cards: Option<String>,
    /// Prefers the cards nearest this GPU.
    pub near: Option<&'static Device>,
    pub timeout: Option<Duration>,
    /// How long a peer's host can be out of reach before the peer is lost.
    pub outage: Option<Duration>,
    /// Replaces what connecting a queue pair would choose.
    pub attributes: Attributes,
}

impl Config {
    pub(super) fn with_environment(mut self) -> Result<Self> {
        if self.transport.is_none() {
            self.transport = Transport::from_environment()?;
        }
        if self.timeout.is_none() {
            self.timeout = Some(settings::default_timeout()?);
        }
        self.listen = self.listen.or_else(|| settings::text("GPURDMA_LISTEN"));
        self.token = self.token.or_else(|| settings::text("GPURDMA_TOKEN"));
        Ok(self)
    }

    pub(super) fn outage(&self) -> Duration {
        self.outage.unwrap_or(Duration::from_secs(30))
    }
}
