//! Who owns an exchange, and what that allows.

use std::fmt;

use super::Inner;
use crate::device::{Access, Gate};
use crate::error::{Cause, Result, Status};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    Host,
    Device,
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

    /// Refuses `access` to the owner's side while work that no stream orders conflicts with it.
    pub(super) fn require_unheld(&self, access: Access) -> Result<()> {
        match self.contents.blocks(self.owner).map(|block| block.storage.holds_against(access)).sum() {
            0 => Ok(()),
            requests => Err(Refusal::Held { state: self.state(), requests }.into()),
        }
    }

    /// Makes tensors and regions over the buffers obey the present state.
    pub(super) fn set_gates(&self) {
        let lent = |wanted| self.loans.iter().any(|&(_, access)| access == wanted);
        let (host, device) = match self.state() {
            State::OnHost => (Gate::Open, Gate::Closed("its exchange is on the host; move it to the device")),
            State::MovingToHost => {
                let closed = Gate::Closed("its exchange is moving to the host");
                (closed, closed)
            }
            State::MovingToDevice | State::OnDevice => {
                let host =
                    Gate::Closed("its exchange is on the device, or moving there; move it to the host");
                if lent(Access::Write) {
                    (host, Gate::Closed("its exchange is on the device and lent mutably; end the loan"))
                } else if lent(Access::Read) {
                    (host, Gate::ReadOnly("its exchange is on the device and lent read-only; end the loan"))
                } else {
                    (host, Gate::Open)
                }
            }
        };
        self.contents.blocks(Side::Host).for_each(|block| block.storage.set_gate(host));
        self.contents.blocks(Side::Device).for_each(|block| block.storage.set_gate(device));
    }
}
