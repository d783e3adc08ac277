//! A second rendezvous, at the standby port of the lowest rank that is still there.

use std::cell::Cell;
use std::io::ErrorKind;
use std::time::Instant;

use super::Control;
use super::rendezvous::{Meeting, Met, Visit};
use super::standby::{self, PATIENCE, Standby};
use crate::error::{Result, ensure, error};
use crate::wait::Deadline;

impl Control {
    fn is_gone(&self, rank: usize) -> bool {
        let state = self.state.lock();
        state.lost[rank] || state.has_left(rank)
    }

    /// To a rank that comes late, survivors that have moved on look dead. Only their letter tells it so.
    fn check_wanted(&self, standby: Option<&Standby>) -> Result<()> {
        self.caught_up().lost[self.rank] |=
            standby.is_some_and(|standby| standby.take_dismissal(&self.secret));
        ensure!(
            !self.is_gone(self.rank),
            PeerLost,
            "the other ranks have given up on rank {}, this one, and gone on without it",
            self.rank
        );
        Ok(())
    }

    /// Meets the ranks that are not lost and make this call too.
    pub fn meet_survivors(&self) -> Result<Met> {
        let standby = self.standby.lock().take();
        self.check_wanted(standby.as_ref())?;
        let Some(standby) = standby else {
            ensure!(self.size() == 1, WrongState, "this group has been shrunk already; shrink its successor");
            return Met::alone();
        };
        // Ranks notice a failure up to one time-out apart, and a host waits that long for stragglers.
        let meeting = |waits: u32| Meeting {
            token: &self.secret,
            rank: self.rank,
            size: self.size(),
            deadline: Deadline::after(self.timeout.saturating_mul(waits)),
        };
        for lower in 0..self.rank {
            let (meeting, came_by) = (meeting(4), Deadline::after(self.timeout.saturating_mul(2)));
            while !self.is_gone(lower) && !came_by.remaining().is_zero() {
                match meeting.visit(self.members[lower].standby, PATIENCE)? {
                    Visit::Met(met) => return Ok(met),
                    Visit::Nobody(cause) if cause.kind() == ErrorKind::TimedOut => {}
                    Visit::Silence => {}
                    _ => break,
                }
            }
        }
        // Without rank 0 nobody reports further deaths, but a dead rank's standby port is closed.
        let next_probe = vec![Cell::new(Instant::now() + PATIENCE); self.size()];
        let is_gone = |rank: usize| {
            if !self.is_gone(rank) && next_probe[rank].get() <= Instant::now() {
                let is_closed = standby::is_closed(&self.members[rank]);
                self.state.lock().lost[rank] |= is_closed;
                next_probe[rank].set(Instant::now() + PATIENCE + self.timeout / 16);
            }
            rank < self.rank || self.is_gone(rank)
        };
        let met = meeting(2).host(&standby.listener, Some(&is_gone))?;
        // The others may have met without this rank meanwhile, and two groups must not go on.
        self.check_wanted(Some(&standby))?;
        let is_left_out = |&rank: &usize| met.members.iter().all(|member| member.rank != rank);
        let left_out: Vec<_> = (0..self.size()).filter(is_left_out).collect();
        left_out.iter().for_each(|&rank| standby.dismiss(&self.members[rank], &self.secret));
        self.announce(&error!(WrongState, "the group has been shrunk; use its successor"), left_out);
        // Of two hosts that finish at once, at least one finds the other's letter here.
        self.check_wanted(Some(&standby)).map(|()| met)
    }
}
