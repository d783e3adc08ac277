//! What ranks say to each other over the control channel. Any change needs a new [`VERSION`].

use std::net::SocketAddr;

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::Activity;
use crate::error::{Error, Status};

pub const MAGIC: [u8; 8] = *b"gpurdma\n";
/// Covers the frames too.
pub const VERSION: u32 = 2;

pub type Secret = [u8; 32];

/// The listener speaks first, so that nothing is ever sent to another program's port.
/// Its layout is the same in every version.
#[derive(Serialize, Deserialize)]
pub struct Banner {
    pub magic: [u8; 8],
    pub version: u32,
    pub challenge: Secret,
}

#[derive(Serialize, Deserialize)]
pub struct Hello {
    pub proof: Secret,
    pub size: usize,
    pub member: Member,
}

/// Shows knowledge of the token without sending it.
pub fn proof(token: &[u8], challenge: &Secret) -> Secret {
    Sha256::new().chain_update(challenge).chain_update(Sha256::digest(token)).finalize().into()
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Member {
    /// The rank with which it came: in a shrunk group, its former one.
    pub rank: usize,
    /// Equal for ranks that can share memory.
    pub host_id: u64,
    /// Its host name and process id.
    pub label: String,
    /// Where it would gather the survivors, were it the lowest of them. The host may be unspecified
    /// in a message, and is then that of the rendezvous.
    pub standby: SocketAddr,
    /// The UDP port, on that address, where it learns that they have left it out.
    pub letterbox: u16,
    /// The TCP port, on that address, where the others would link to it as their hub.
    pub hub_port: u16,
}

impl Member {
    pub fn hub_address(&self) -> SocketAddr {
        let mut address = self.standby;
        address.set_port(self.hub_port);
        address
    }
}

/// A failure of the whole group.
#[derive(Clone, Serialize, Deserialize)]
pub struct Verdict {
    status: u8,
    text: String,
    /// The ranks that it finds dead or stopped.
    pub lost: Vec<usize>,
    /// Whether they have ended for certain, and are not just out of reach.
    pub are_dead: bool,
}

impl Verdict {
    /// What a status means to the other ranks. The rest tell them only that a peer has failed.
    const SHARED: [Status; 6] = [
        Status::PeerLost,
        Status::Timeout,
        Status::Mismatch,
        Status::Unavailable,
        Status::Unsupported,
        Status::Network,
    ];

    pub fn new(error: &Error, lost: Vec<usize>) -> Self {
        let status = Self::SHARED.iter().position(|&status| status == error.status()).unwrap_or(0);
        Self { status: status as u8, text: error.to_string(), lost, are_dead: false }
    }

    pub fn error(&self) -> Error {
        Error::new(Self::SHARED.get(self.status as usize).copied().unwrap_or(Status::PeerLost), &self.text)
    }
}

/// The hub's view of who holds the group up.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Roll {
    pub silent: Vec<usize>,
    /// The ranks that have made the fewest collective calls, and how many that is.
    pub last: Vec<usize>,
    pub fewest_calls: u64,
}

#[derive(Clone, Serialize, Deserialize)]
pub enum RankMessage {
    /// The rendezvous is another job's.
    WrongToken,
    /// The rendezvous still waits for these ranks.
    Awaiting(String),
    Welcome {
        members: Vec<Member>,
        secret: Secret,
    },
    /// Part of the set-up, for one rank or with `None` for all the others.
    Mail {
        from: usize,
        to: Option<usize>,
        body: Vec<u8>,
    },
    /// Goes back to its sender too, which then knows that it has been passed on.
    Relay {
        from: usize,
        to: usize,
        frame: Vec<u8>,
    },
    Beat {
        calls: u64,
    },
    Roll(Roll),
    Failed(Verdict),
    Left {
        rank: usize,
        calls: u64,
        last_error: Option<String>,
        /// It lives on in a shrunk group.
        goes_on: bool,
    },
    /// Follows the banner: whether the rendezvous listens on all addresses of its host.
    Scope {
        is_wide: bool,
    },
    /// The rendezvous is about to move, so come again.
    Again,
    /// Opens a link to a new hub.
    Follow {
        rank: usize,
        proof: Secret,
    },
    /// For the hub.
    Activity(Activity),
    AskForActivity,
    AskForReport {
        from: usize,
    },
    /// For the rank that asked, or for all just before the group's first failure.
    Report {
        to: Option<usize>,
        text: String,
    },
    /// It has destroyed one group, and goes on in others.
    LeftTeam {
        team: u32,
        rank: usize,
        calls: u64,
        /// Sorted, and with that rank among them.
        to: Vec<usize>,
    },
}

/// "rank 2", or "ranks 1, 2 and 5", cut short when they are many.
pub fn name_ranks(ranks: &[usize]) -> String {
    const MAX_NAMED: usize = 8;
    let mut words: Vec<_> = ranks.iter().take(MAX_NAMED).map(usize::to_string).collect();
    if ranks.len() > MAX_NAMED {
        words.push(format!("{} more", ranks.len() - MAX_NAMED));
    }
    match words.split_last() {
        Some((last, [])) => format!("rank {last}"),
        Some((last, others)) => format!("ranks {} and {last}", others.join(", ")),
        None => "no rank".into(),
    }
}
