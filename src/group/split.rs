//! Subgroups. They have their own ranks, calls and tags, and share all else with the group that joined.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::nccl::Communicator;
use super::team::Team;
use super::{Group, Label};
use crate::error::{Result, ensure};

impl Group {
    /// The ranks with this one's `color`, in the order of their `key` and then of their rank. All ranks call it
    /// together.
    pub fn split(&self, color: Option<u32>, key: i64) -> Result<Option<Self>> {
        let (mesh, last_id) = (self.mesh(), &self.shared.last_team);
        let own = [color.map_or(u64::MAX, u64::from), key as u64, last_id.load(Ordering::Relaxed).into()];
        let all = self.all_gather_words(Label::SPLIT, own)?;
        // Subgroups with one id have no rank in common.
        let id = all.iter().map(|[.., last_id]| last_id + 1).max().unwrap_or(1);
        ensure!(id < 1 << 31, Limit, "a group can be split at most 2^31 times");
        last_id.store(id as u32, Ordering::Relaxed);
        let mut ranks: Vec<_> = (0..all.len()).filter(|&rank| all[rank][0] == own[0]).collect();
        ranks.sort_by_key(|&rank| all[rank][1] as i64);
        let joined_ranks = ranks.iter().map(|&rank| self.team.joined_ranks[rank]).collect();
        let mut team = Team::new(id as u32, joined_ranks, &mesh.control, mesh.has_mailboxes());
        if let Some(nccl) = &mesh.nccl {
            let made =
                (color.is_some() && team.rank == 0).then(|| Communicator::new_id(self.context.device()));
            let own_id = made.transpose().map_err(|cause| mesh.control.fail_here(cause))?;
            let ids = self.all_gather_words(Label::SPLIT, own_id.map_or([0; 16], bytemuck::cast))?;
            let connect = |_| nccl.connect_subgroup(bytemuck::cast(ids[ranks[0]]), team.rank, team.size());
            team.communicator =
                color.map(connect).transpose().map_err(|cause| mesh.control.fail_here(cause))?;
        }
        color.inspect(|_| mesh.control.enter_team(team.id, &team.joined_ranks));
        Ok(color.map(|_| Self {
            context: Arc::clone(&self.context),
            team: Arc::new(team),
            shared: Arc::clone(&self.shared),
        }))
    }
}
