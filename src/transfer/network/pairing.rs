//! Which of our cards talks to which of a peer's.

use crate::transfer::control::CardInfo;

const MAX_LANES: usize = 8;
/// Lanes through worse cards, for when the best fail.
const STANDBY_LANES: usize = 2;

/// The pairs of cards, as indexes into both lists, and their costs. Both sides come to the same.
pub fn pair_cards(dialer: &[CardInfo], acceptor: &[CardInfo]) -> Vec<([usize; 2], u32)> {
    let common = dialer.iter().filter(|card| acceptor.iter().any(|other| other.link == card.link));
    let Some(best) = common.min_by_key(|card| card.rank) else { return Vec::new() };
    let mut sides = [dialer, acceptor]
        .map(|all| (0..all.len()).filter(|&at| all[at].link == best.link).collect::<Vec<_>>());
    let zip = |[ours, theirs]: &[Vec<usize>; 2]| {
        let count = ours.len().max(theirs.len());
        (0..count).map(|at| [ours[at % ours.len()], theirs[at % theirs.len()]]).collect::<Vec<_>>()
    };
    // Cards in the same place are on the same rail, and on some fabrics reach no others.
    let rails = zip(&sides);
    for (side, all) in sides.iter_mut().zip([dialer, acceptor]) {
        let least = side.iter().map(|&at| all[at].rank).min();
        side.retain(|&at| Some(all[at].rank) == least);
    }
    let mut pairs = zip(&sides);
    pairs.truncate(MAX_LANES);
    let cost = |[ours, theirs]: [usize; 2]| u32::from(dialer[ours].rank) + u32::from(acceptor[theirs].rank);
    let mut others: Vec<_> = rails.into_iter().filter(|pair| !pairs.contains(pair)).collect();
    others.sort_by_key(|&pair| cost(pair));
    pairs.extend(others.into_iter().take(STANDBY_LANES.min(MAX_LANES - pairs.len())));
    pairs.into_iter().map(|pair| (pair, cost(pair))).collect()
}

#[cfg(test)]
#[test]
fn the_nearest_cards_pair_up_and_rails_stand_by() {
    let cards = |link: &str, ranks: &[u8]| -> Vec<_> {
        ranks.iter().map(|&rank| CardInfo { name: String::new(), link: link.into(), rank }).collect()
    };
    let pairs = pair_cards(&cards("RoCE", &[0, 1, 2, 2]), &cards("RoCE", &[2, 2, 1, 0]));
    assert_eq!(pairs, [([0, 3], 0), ([0, 0], 2), ([3, 3], 2)]);
    assert_eq!(pair_cards(&cards("RoCE", &[0, 0]), &cards("RoCE", &[0])), [([0, 0], 0), ([1, 0], 0)]);
    let mixed = [cards("RoCE", &[1]), cards("InfiniBand", &[0])].concat();
    assert_eq!(pair_cards(&mixed, &mixed), [([1, 1], 0)]);
    assert_eq!(pair_cards(&mixed, &cards("RoCE", &[0])), [([0, 0], 1)]);
    assert!(pair_cards(&mixed, &cards("tcp", &[0])).is_empty());
}
