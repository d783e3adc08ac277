//! Who has destroyed a subgroup, or the whole while it still has a subgroup, and so stays connected.

use std::time::Instant;

use rustc_hash::FxHashMap;

use super::Need;

#[derive(Default)]
struct TeamRecord {
    /// Empty while this rank has yet to make the team.
    others: Vec<usize>,
    /// By rank: the collective calls that it had made in the team.
    departures: FxHashMap<usize, u64>,
    latest_departure: Option<Instant>,
}

/// Those that this rank is in, or is about to be in.
pub struct Teams {
    by_id: FxHashMap<u32, TeamRecord>,
    /// Ids rise, so a lower one that is not listed is that of a team which this rank has left.
    latest: u32,
}

impl Teams {
    pub fn new(rank: usize, size: usize) -> Self {
        let mut teams = Self { by_id: FxHashMap::default(), latest: 0 };
        teams.enter(0, (0..size).filter(|&other| other != rank).collect());
        teams
    }

    pub fn enter(&mut self, team: u32, others: Vec<usize>) {
        (self.by_id.entry(team).or_default().others, self.latest) = (others, team);
    }

    /// Gives the ranks that are still in it.
    pub fn leave(&mut self, team: u32) -> Vec<usize> {
        let TeamRecord { mut others, departures, .. } = self.by_id.remove(&team).unwrap_or_default();
        others.retain(|rank| !departures.contains_key(rank));
        others
    }

    pub fn note_departure(&mut self, team: u32, rank: usize, calls: u64) {
        if team > self.latest || self.is_in(team) {
            let record = self.by_id.entry(team).or_default();
            record.departures.insert(rank, calls);
            record.latest_departure = Some(Instant::now());
        }
    }

    pub fn is_in(&self, team: u32) -> bool {
        self.by_id.contains_key(&team)
    }

    pub fn has_left(&self, team: u32, rank: usize) -> bool {
        self.by_id.get(&team).is_some_and(|team| team.departures.contains_key(&rank))
    }

    /// From the team in which `need` is.
    pub fn latest_departure(&self, need: Need) -> Option<Instant> {
        let (Need::Member { team, .. } | Need::Notification { team } | Need::Message { team }) = need else {
            return None;
        };
        self.by_id.get(&team)?.latest_departure
    }

    pub fn has_departures(&self) -> bool {
        self.by_id.values().any(|team| !team.departures.is_empty())
    }

    /// A rank without which `need` cannot be met, and which has left its team or `has_left_all`.
    pub fn missed(&self, need: Need, has_left_all: impl Fn(usize) -> bool) -> Option<usize> {
        match need {
            Need::Collective { call, .. } => {
                let departures = self.by_id.get(&0)?.departures.iter();
                departures.filter(|&(_, &calls)| calls < call).map(|(&rank, _)| rank).min()
            }
            Need::Member { team, peer } => self.has_left(team, peer).then_some(peer),
            Need::Notification { team } | Need::Message { team } => {
                let TeamRecord { others, departures, .. } = self.by_id.get(&team)?;
                let are_all_gone =
                    others.iter().all(|&rank| departures.contains_key(&rank) || has_left_all(rank));
                others.first().copied().filter(|_| are_all_gone)
            }
            Need::Peer(_) | Need::Anyone => None,
        }
    }
}
