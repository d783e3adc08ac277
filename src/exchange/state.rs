//! Who owns an exchange, and what that allows.

use std::fmt;

use super::Inner;
use super::block::Block;
use crate::device::{Access, Gate};
use crate::error::{Cause, Result, Status};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    Host,
    Device,
}

impl Side {
    pub(super) fn other(self) -> Self {
        if self == Self::Host { Self::Device } else { Self::Host }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    OnHost,
    MovingToDevice,
    OnDevice,
    MovingToHost,
}

impl fmt::Display for State {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(match self {
            Self::OnHost => "on the host",
            Self::MovingToDevice => "moving to the device",
            Self::OnDevice => "on the device",
            Self::MovingToHost => "moving to the host",
        })
    }
}

#[derive(Debug, thiserror::Error)]
enum Refusal {
    #[error("the exchange is {state}, and this call needs it on the host; {remedy}")]
    NotOnHost { state: State, remedy: &'static str },
    #[error("the exchange is {0}, and this call needs it on the device; move it there first")]
    NotOnDevice(State),
    #[error(
        "the exchange is {state}, where {requests} transfer(s) still use its buffers; complete them first"
    )]
    Held { state: State, requests: usize },
}

impl Cause for Refusal {
    fn status(&self) -> Status {
        Status::WrongState
    }
}

impl Inner {
    pub(super) fn state(&self) -> State {
        match (self.owner, self.pending.is_some()) {
            (Side::Host, false) => State::OnHost,
            (Side::Host, true) => State::MovingToHost,
            (Side::Device, false) => State::OnDevice,
            (Side::Device, true) => State::MovingToDevice,
        }
    }

    /// Completes the pending move if its copies have ended.
    pub(super) fn settle(&mut self) -> Result<()> {
        let Some(pending) = &mut self.pending else { return Ok(()) };
        if !pending.poll()? {
            return Ok(());
        }
        if self.owner == Side::Host {
            self.contents.expose_host(true)?;
            if std::mem::take(&mut self.fields_returning) {
                self.contents.write_pointers(Side::Host);
            }
        }
        self.pending = None;
        // The device side has been open since the move there began.
        if self.owner == Side::Host {
            self.set_gates();
        }
        Ok(())
    }

    pub(super) fn require(&mut self, side: Side) -> Result<()> {
        // A stream orders the device's use after a move that is still pending, so that need not be polled.
        if side == Side::Device && self.owner == Side::Device {
            return Ok(());
        }
        self.settle()?;
        let state = self.state();
        let remedy = match (side, state) {
            (Side::Device, _) => return Err(Refusal::NotOnDevice(state).into()),
            (Side::Host, State::OnHost) => return Ok(()),
            (Side::Host, State::MovingToHost) => "wait for the move first",
            (Side::Host, _) => "move it back first",
        };
        Err(Refusal::NotOnHost { state, remedy }.into())
    }

    /// Refuses `access` to `blocks` while work that no stream orders conflicts with it.
    pub(super) fn require_unheld<'a>(
        &self,
        blocks: impl Iterator<Item = &'a Block>,
        access: Access,
    ) -> Result<()> {
        match blocks.map(|block| block.storage.holds_against(access)).sum() {
            0 => Ok(()),
            requests => Err(Refusal::Held { state: self.state(), requests }.into()),
        }
    }

    /// What tensors and regions over one side may do now.
    pub(super) fn gate(&self, side: Side) -> Gate {
        let lent = |wanted| self.loans.iter().any(|&(_, access)| access == wanted);
        match (self.state(), side) {
            (State::OnHost, Side::Host) => Gate::Open,
            (State::OnHost, Side::Device) => {
                Gate::Closed("its exchange is on the host; move it to the device")
            }
            (State::MovingToHost, _) => {
                Gate::Closed("its exchange is moving to the host; wait for the exchange")
            }
            (_, Side::Host) => {
                Gate::Closed("its exchange is on the device, or moving there; move it to the host")
            }
            _ if lent(Access::Write) => Gate::Closed("its exchange is lent mutably; end the loan"),
            _ if lent(Access::Read) => Gate::ReadOnly("its exchange is lent read-only; end the loan"),
            _ => Gate::Open,
        }
    }

    pub(super) fn set_gates(&self) {
        if !self.shared {
            return;
        }
        for side in [Side::Host, Side::Device] {
            let gate = self.gate(side);
            self.contents.blocks(side).for_each(|block| block.storage.set_gate(gate));
        }
    }
}
