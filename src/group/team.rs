//! The ranks of one group: all that have joined, or those of a subgroup.

use std::hash::Hash;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use rustc_hash::FxHashMap;

use super::control::{Control, Need};
use super::local::MAX_RANKS_FOR_GPU_RING;
use super::nccl::Communicator;
use crate::error::Error;

/// How many hosts, or sets of hosts, exchange data directly.
const FAN_OUT: usize = 8;

/// A set of ranks that contains this one, and the smaller sets that it is made of. All lists are sorted.
pub struct TeamLevel {
    pub members: Vec<usize>,
    pub parts: Vec<Vec<usize>>,
}

pub struct Team {
    /// 0 for all the ranks that have joined.
    pub id: u32,
    pub rank: usize,
    /// Each one's rank among all that have joined.
    pub joined_ranks: Vec<usize>,
    ranks_by_joined: FxHashMap<usize, usize>,
    /// Whether mailboxes connect them all.
    pub is_local: bool,
    pub hosts: Vec<Vec<usize>>,
    /// From this rank's host up to all the ranks.
    pub levels: Vec<TeamLevel>,
    pub communicator: Option<Arc<Communicator>>,
    /// Of a subgroup. The control channel counts those of the whole.
    calls: AtomicU64,
}

/// Whether frames of that context belong to a collective.
#[inline]
pub fn is_collective(context: u32) -> bool {
    context % 2 == 1
}

/// The id of the team that has that context.
#[inline]
pub fn team_of(context: u32) -> u32 {
    context / 2
}

/// The fewest nearly equal numbers, none above `max`, that add up to `total`.
fn split_evenly(total: usize, max: usize) -> impl Iterator<Item = usize> {
    let count = total.div_ceil(max);
    (0..count).map(move |index| total * (index + 1) / count - total * index / count)
}

/// The ranks of each host, given each rank's host.
pub fn hosts<H: Hash + Eq>(by_rank: impl Iterator<Item = H>) -> Vec<Vec<usize>> {
    let (mut hosts, mut places) = (Vec::<Vec<_>>::new(), FxHashMap::default());
    for (rank, host) in by_rank.enumerate() {
        let place = *places.entry(host).or_insert(hosts.len());
        hosts.resize(places.len(), Vec::new());
        hosts[place].push(rank);
    }
    hosts
}

/// The sets around `rank` in a tree over the ranks, whose lowest sets are the hosts.
pub fn levels(hosts: &[Vec<usize>], rank: usize) -> Vec<TeamLevel> {
    let mut sets: Vec<Vec<usize>> = hosts.iter().flatten().map(|&rank| vec![rank]).collect();
    let mut widths: Vec<_> =
        hosts.iter().flat_map(|host| split_evenly(host.len(), MAX_RANKS_FOR_GPU_RING)).collect();
    let mut levels = Vec::new();
    while sets.len() > 1 {
        if widths.len() == sets.len() {
            widths = split_evenly(sets.len(), FAN_OUT).collect();
        }
        let mut rest = sets.into_iter();
        let join = |&width: &usize| {
            let parts: Vec<_> = rest.by_ref().take(width).collect();
            let mut members = parts.concat();
            members.sort_unstable();
            if members.contains(&rank) {
                levels.push(TeamLevel { members: members.clone(), parts });
            }
            members
        };
        sets = widths.iter().map(join).collect();
    }
    levels
}

impl Team {
    pub fn new(id: u32, joined_ranks: Vec<usize>, control: &Control, has_mailboxes: bool) -> Self {
        let ranks_by_joined: FxHashMap<_, _> =
            joined_ranks.iter().zip(0..).map(|(&joined, rank)| (joined, rank)).collect();
        let rank = ranks_by_joined[&control.rank];
        let hosts = hosts(joined_ranks.iter().map(|&joined| control.members[joined].host_id));
        Self {
            id,
            rank,
            joined_ranks,
            ranks_by_joined,
            is_local: has_mailboxes && hosts.len() == 1,
            levels: levels(&hosts, rank),
            hosts,
            communicator: None,
            calls: AtomicU64::new(0),
        }
    }

    #[inline]
    pub fn size(&self) -> usize {
        self.joined_ranks.len()
    }

    /// The ranks of this rank's host.
    pub fn host(&self) -> &[usize] {
        self.hosts.iter().find(|host| host.contains(&self.rank)).expect("each rank has a host")
    }

    /// Of a member.
    pub fn rank_of(&self, joined_rank: usize) -> usize {
        self.ranks_by_joined.get(&joined_rank).copied().unwrap_or(joined_rank)
    }

    #[inline]
    pub fn message_context(&self) -> u32 {
        2 * self.id
    }

    #[inline]
    pub fn collective_context(&self) -> u32 {
        2 * self.id + 1
    }

    /// What the collective `call` depends on, while it waits for `peer`.
    #[inline]
    pub fn need(&self, call: u64, peer: Option<usize>) -> Need {
        match (self.id, peer) {
            (0, _) => Need::Collective { call, peer },
            (team, Some(peer)) => Need::Member { team, peer: self.joined_ranks[peer] },
            (_, None) => Need::Anyone,
        }
    }

    pub fn calls(&self, control: &Control) -> u64 {
        if self.id == 0 { control.calls() } else { self.calls.load(Ordering::Relaxed) }
    }

    /// Numbers a collective call.
    #[inline]
    pub fn next_call(&self, control: &Control) -> u64 {
        if self.id == 0 { control.next_call() } else { self.calls.fetch_add(1, Ordering::Relaxed) + 1 }
    }

    /// Counts a collective call that failed here, so that the next cannot be taken for it.
    pub fn skip_call(&self, control: &Control, cause: &Error) {
        if self.id == 0 { control.skip_call(cause) } else { _ = self.next_call(control) }
    }

    /// Breaks the group for a failure within a collective call, unless all ranks can see its cause.
    pub fn fail_call(&self, control: &Control, call: u64, cause: Error) -> Error {
        if self.id == 0 { control.fail_call(call, cause) } else { control.fail_here(cause) }
    }
}
