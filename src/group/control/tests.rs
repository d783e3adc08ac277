//! Who is blamed when news of failures crosses.

use std::thread;

use super::rendezvous::Rendezvous;
use super::*;

const TIMEOUT: Duration = Duration::from_secs(60);

fn ranks<const SIZE: usize>(timeout: Duration) -> [Arc<Control>; SIZE] {
    let listener = address::listen("127.0.0.1", 0).unwrap().unwrap();
    let address = listener.local_addr().unwrap();
    let all = on_each(0..SIZE, |rank| {
        let rendezvous = Rendezvous { token: b"", rank, size: SIZE, deadline: Deadline::after(TIMEOUT) };
        if rank == 0 { rendezvous.host(&listener, None) } else { rendezvous.accept_invitation(address) }
    });
    let mut all = all.into_iter();
    std::array::from_fn(|_| Control::start(all.next().unwrap().unwrap(), timeout).unwrap())
}

fn two_ranks(timeout: Duration) -> [Arc<Control>; 2] {
    ranks(timeout)
}

fn on_each<T: Send>(ranks: impl Iterator<Item = usize>, work: impl Fn(usize) -> T + Sync) -> Vec<T> {
    let work = &work;
    thread::scope(|scope| {
        let threads: Vec<_> = ranks.map(|rank| scope.spawn(move || work(rank))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

/// The new groups of all of three ranks but `absent`.
fn go_on_without(ranks: &[Arc<Control>; 3], absent: usize) -> Vec<Met> {
    let all = on_each((0..3).filter(|&rank| rank != absent), |rank| ranks[rank].meet_survivors().unwrap());
    assert!(all.iter().all(|met| met.members.len() == 2));
    all
}

/// Ends the links without a word, as a network that splits does.
fn cut_off(ranks: &[Arc<Control>]) {
    ranks.iter().for_each(|rank| stop_listening(rank));
    ranks.iter().for_each(|rank| drop(rank.state.lock().close()));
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
    ranks.iter().for_each(|rank| rank.close());
}

#[test]
fn a_rank_keeps_its_own_fault_when_a_peer_was_quicker() {
    let ranks = two_ranks(TIMEOUT);
    ranks[1].fail(&consequence());
    assert_eq!(ranks[0].collect::<()>(1).unwrap_err().status(), Status::Network);
    assert_eq!(ranks[0].fail_set_up(own_fault()).to_string(), "no descriptors left");
    ranks.iter().for_each(|rank| rank.close());
}

#[test]
fn a_peers_death_explains_a_system_error() {
    let ranks = two_ranks(TIMEOUT);
    drop(ranks[1].state.lock().close());
    ranks[1].ring();
    assert_eq!(ranks[0].collect::<()>(1).unwrap_err().status(), Status::PeerLost);
    let failure = ranks[0].fail_set_up(error!(Io, "connection reset"));
    assert!(failure.to_string().contains("has died"), "{failure}");
    ranks.iter().for_each(|rank| rank.close());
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
    const SHORT: Duration = Duration::from_millis(500);
    for sleeper in 0..2 {
        let (ranks, other) = (ranks::<3>(SHORT), 1 - sleeper);
        stop_listening(&ranks[sleeper]);
        thread::sleep(SHORT);
        ranks[other].announce(&error!(PeerLost, "it sleeps"), vec![sleeper]);
        let failure = ranks[sleeper].give_up(Need::Peer(other), &Deadline::after(Duration::ZERO));
        assert_eq!(failure.to_string(), "it sleeps");
        assert_given_up(ranks[sleeper].meet_survivors());
        go_on_without(&ranks, sleeper);
        ranks.iter().for_each(|rank| rank.close());
    }
}

#[test]
fn a_rank_that_comes_after_the_others_have_gone_on_forms_no_group() {
    for (late, hears) in [(0, true), (2, true), (0, false), (2, false)] {
        let ranks = ranks::<3>(Duration::from_millis(400));
        cut_off(&ranks);
        let _successors = go_on_without(&ranks, late);
        (0..3).filter(|&rank| rank != late).for_each(|rank| ranks[rank].close());
        if hears {
            assert_given_up(ranks[late].meet_survivors());
        } else {
            // The dismissals are lost while the network is split.
            while ranks[late].letterbox.as_ref().unwrap().take_dismissal(&ranks[late].secret) {}
            assert_no_majority(ranks[late].meet_survivors());
        }
    }
}

fn assert_no_majority(met: Result<Met>) {
    let failure = met.err().expect("no group");
    assert!(failure.status() == Status::PeerLost && failure.to_string().contains("no majority"), "{failure}");
}

#[test]
fn half_of_the_ranks_are_no_majority_unless_another_has_died() {
    for is_dead in [false, true] {
        let ranks = ranks::<4>(Duration::from_millis(400));
        cut_off(&ranks);
        ranks[3].standby.lock().take_if(|_| is_dead);
        for met in on_each(0..2, |rank| ranks[rank].meet_survivors()) {
            if is_dead { assert_eq!(met.unwrap().members.len(), 2) } else { assert_no_majority(met) }
        }
    }
}

#[test]
fn a_connection_that_is_reset_proves_no_death() {
    let ranks = two_ranks(Duration::from_millis(400));
    stop_listening(&ranks[1]);
    // Closing a socket with input unread resets its connection.
    ranks[0].mail(Some(1), &());
    link::sleep_on(&mut ranks[1].state.lock().interests().1, TIMEOUT);
    drop(ranks[1].state.lock().close());
    let failure = ranks[0].collect::<()>(1).unwrap_err();
    assert!(failure.to_string().contains("its connection was cut"), "{failure}");
    assert_no_majority(ranks[0].meet_survivors());
}

#[test]
fn ranks_that_leave_at_once_are_not_taken_for_dead() {
    for _ in 0..20 {
        let ranks = ranks::<6>(TIMEOUT);
        on_each([0, 1, 2, 4].into_iter(), |rank| ranks[rank].close());
        for (own, peer) in [(3, 0), (3, 4), (5, 1), (5, 2)] {
            let failure = ranks[own].collect::<()>(peer).unwrap_err();
            assert_eq!(failure.to_string(), format!("rank {peer} has left the group"));
        }
        // Its goodbye is lost, as if it had died.
        drop(ranks[5].state.lock().close());
        ranks[5].close();
        let failure = ranks[3].collect::<()>(5).unwrap_err().to_string();
        assert!(failure.starts_with("rank 5 (") && failure.contains("has died"), "{failure}");
        ranks[3].close();
    }
}

#[test]
fn relayed_frames_arrive_once_and_in_order_while_hubs_leave() {
    let ranks = ranks::<4>(TIMEOUT);
    on_each(0..3, |rank| match rank {
        2 => (0..=u8::MAX).for_each(|frame| {
            ranks[2].relay(3, vec![frame]);
            thread::sleep(Duration::from_micros(20));
        }),
        _ => {
            thread::sleep(Duration::from_millis(3) * (rank as u32 + 1));
            ranks[rank].close();
        }
    });
    for rank in &ranks[2..] {
        let mut frames = Vec::new();
        let has_all = || {
            frames.extend(rank.next_relayed().map(|(.., frame)| frame[0]));
            Ok(frames.len() == 256)
        };
        assert!(Deadline::after(TIMEOUT).poll(has_all).unwrap());
        assert!(frames.into_iter().eq(0..=u8::MAX) && rank.check(Need::Anyone).is_ok());
    }
    ranks[2..].iter().for_each(|rank| rank.close());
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
    ranks.iter().for_each(|rank| rank.close());
}
