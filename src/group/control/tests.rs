//! Which cause the ranks report when several fail during the set-up.

use std::thread;

use super::rendezvous::{self, Meeting};
use super::*;

const TIMEOUT: Duration = Duration::from_secs(60);

fn two_ranks() -> [Arc<Control>; 2] {
    let listener = rendezvous::listen("127.0.0.1", 0).unwrap();
    let address = listener.local_addr().unwrap();
    let meeting = |rank| Meeting { token: b"", rank, size: 2, deadline: Deadline::after(TIMEOUT) };
    let guest = thread::spawn(move || meeting(1).accept_invitation(address));
    [meeting(0).host(&listener, None), guest.join().unwrap()]
        .map(|met| Control::start(met.unwrap(), TIMEOUT).unwrap())
}

fn own_fault() -> Error {
    error!(Io, "no descriptors left")
}

fn consequence() -> Error {
    error!(Network, "the peer's device is closed")
}

#[test]
fn a_ranks_own_fault_is_announced_before_its_consequence() {
    let ranks = two_ranks();
    let failures = thread::scope(|scope| {
        let peer = scope.spawn(|| ranks[1].fail_set_up(consequence()));
        thread::sleep(Duration::from_millis(10));
        [ranks[0].fail_set_up(own_fault()), peer.join().unwrap()]
    });
    assert_eq!(
        failures.map(|failure| failure.to_string()),
        ["no descriptors left", "rank 0 failed: no descriptors left"]
    );
    ranks.iter().for_each(|rank| rank.close(false));
}

#[test]
fn a_rank_keeps_its_own_fault_when_a_peer_was_quicker() {
    let ranks = two_ranks();
    ranks[1].fail(&consequence());
    assert_eq!(ranks[0].collect::<()>(1).unwrap_err().status(), Status::Network);
    assert_eq!(ranks[0].fail_set_up(own_fault()).to_string(), "no descriptors left");
    ranks.iter().for_each(|rank| rank.close(false));
}

#[test]
fn a_peers_death_explains_a_system_error() {
    let ranks = two_ranks();
    ranks[1].state.lock().close();
    ranks[1].ring();
    assert_eq!(ranks[0].collect::<()>(1).unwrap_err().status(), Status::PeerLost);
    let failure = ranks[0].fail_set_up(error!(Io, "connection reset"));
    assert!(failure.to_string().contains("has died"), "{failure}");
    ranks.iter().for_each(|rank| rank.close(false));
}
