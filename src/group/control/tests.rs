//! Who is blamed when news of failures crosses.

use std::thread;

use super::rendezvous::{self, Meeting};
use super::*;

const TIMEOUT: Duration = Duration::from_secs(60);

fn two_ranks(timeout: Duration) -> [Arc<Control>; 2] {
    let listener = rendezvous::listen("127.0.0.1", 0).unwrap();
    let address = listener.local_addr().unwrap();
    let meeting = |rank| Meeting { token: b"", rank, size: 2, deadline: Deadline::after(TIMEOUT) };
    let guest = thread::spawn(move || meeting(1).accept_invitation(address));
    [meeting(0).host(&listener, None), guest.join().unwrap()]
        .map(|met| Control::start(met.unwrap(), timeout).unwrap())
}

fn own_fault() -> Error {
    error!(Io, "no descriptors left")
}

fn consequence() -> Error {
    error!(Network, "the peer's device is closed")
}

#[test]
fn a_ranks_own_fault_is_announced_before_its_consequence() {
    let ranks = two_ranks(TIMEOUT);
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
    let ranks = two_ranks(TIMEOUT);
    ranks[1].fail(&consequence());
    assert_eq!(ranks[0].collect::<()>(1).unwrap_err().status(), Status::Network);
    assert_eq!(ranks[0].fail_set_up(own_fault()).to_string(), "no descriptors left");
    ranks.iter().for_each(|rank| rank.close(false));
}

#[test]
fn a_peers_death_explains_a_system_error() {
    let ranks = two_ranks(TIMEOUT);
    ranks[1].state.lock().close();
    ranks[1].ring();
    assert_eq!(ranks[0].collect::<()>(1).unwrap_err().status(), Status::PeerLost);
    let failure = ranks[0].fail_set_up(error!(Io, "connection reset"));
    assert!(failure.to_string().contains("has died"), "{failure}");
    ranks.iter().for_each(|rank| rank.close(false));
}

/// Ends the rank's thread, as if it were the last to wake after the process was stopped.
fn stop_listening(rank: &Control) {
    rank.state.lock().is_closed = true;
    rank.ring();
    rank.thread.lock().take().unwrap().join().unwrap();
    rank.state.lock().is_closed = false;
}

fn assert_given_up(met: Result<Met>) {
    let failure = met.err().expect("no group of its own");
    assert!(failure.to_string().contains("have given up on rank"), "{failure}");
}

#[test]
fn a_rank_that_wakes_blames_nobody_and_forms_no_group() {
    const SHORT: Duration = Duration::from_millis(160);
    for sleeper in 0..2 {
        let (ranks, other) = (two_ranks(SHORT), 1 - sleeper);
        stop_listening(&ranks[sleeper]);
        thread::sleep(SHORT);
        ranks[other].announce(&error!(PeerLost, "it sleeps"), vec![sleeper]);
        let failure = ranks[sleeper].give_up(Need::Peer(other), &Deadline::after(Duration::ZERO));
        assert_eq!(failure.to_string(), "it sleeps");
        assert_given_up(ranks[sleeper].meet_survivors());
        assert_eq!(ranks[other].meet_survivors().unwrap().members.len(), 1);
        ranks.iter().for_each(|rank| rank.close(false));
    }
}

#[test]
fn a_rank_that_comes_after_the_others_have_gone_on_forms_no_group() {
    const SHORT: Duration = Duration::from_millis(100);
    for late in 0..2 {
        let ranks = two_ranks(SHORT);
        // As when rank 0 of a larger group has died, and no news passes between the rest.
        for rank in &ranks {
            stop_listening(rank);
            rank.state.lock().close();
        }
        assert_eq!(ranks[1 - late].meet_survivors().unwrap().members.len(), 1);
        ranks[1 - late].close(false);
        assert_given_up(ranks[late].meet_survivors());
    }
}

#[test]
fn a_rank_that_is_left_out_while_it_looks_for_the_others_forms_no_group() {
    let ranks = two_ranks(TIMEOUT);
    thread::scope(|scope| {
        let straggler = scope.spawn(|| ranks[1].meet_survivors());
        let standby = ranks[0].standby.lock().take().unwrap();
        let visit = standby.accept().unwrap();
        ranks[0].announce(&error!(WrongState, "shrunk"), vec![1]);
        drop((standby, visit));
        assert_given_up(straggler.join().unwrap());
    });
    ranks.iter().for_each(|rank| rank.close(false));
}
