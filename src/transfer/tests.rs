//! That a post does not block. Only a test inside the library can hold the engine's lock or stop its thread.

use std::sync::{Arc, mpsc};
use std::time::Duration;

use super::*;
use crate::device::{Span, Storage};
use crate::error::{Result, Status};
use crate::sync::wait::Deadline;

const LEN: usize = 4096;
/// Only a failing test waits this long.
const PATIENCE: Duration = Duration::from_secs(60);

/// Memory whose bytes count up, and a peer's zeroed memory that is mapped here.
struct Pair {
    source: Arc<Memory>,
    remote: Remote,
    target: Arc<Memory>,
    _published: Publication,
}

impl Pair {
    fn new() -> Self {
        let memory = |name: &str, step: usize| {
            let config = Config { name: name.into(), transport: Some(Transport::Shm), ..Config::default() };
            let span = Span::whole(Storage::shareable(LEN).unwrap());
            let bytes: [u8; LEN] = std::array::from_fn(|at| (at * step) as u8);
            // SAFETY: the storage is new and that long.
            unsafe { (span.address() as *mut [u8; LEN]).write(bytes) };
            Memory::new(&Endpoint::new(config).unwrap(), span, true, false).unwrap()
        };
        let (source, target) = (memory("near", 1), memory("far", 0));
        let _published = target.publish("all", 0..LEN, Rights::ALL).unwrap();
        let remote =
            source.endpoint().add_peer(target.endpoint().address().clone()).unwrap().open("all").unwrap();
        remote.wait(&Deadline::after(PATIENCE)).unwrap();
        Self { source, remote, target, _published }
    }

    fn write_byte(&self, local: usize, remote: usize, notification: Option<&[u8]>) -> Result<Transfer> {
        let (direction, pieces) = (Direction::Write, Pieces::contiguous(1));
        let (local_offset, remote_offset, after) = (local, remote, Vec::new());
        let request = TransferRequest {
            direction,
            pieces,
            local_offset,
            remote_offset,
            notification,
            after,
            is_duplex: false,
        };
        self.source.post(&self.remote, request)
    }

    fn target_byte(&self, at: usize) -> u8 {
        assert!(at < LEN);
        // SAFETY: the byte lies in the memory.
        unsafe { (self.target.span().address() as *const u8).add(at).read() }
    }

    /// Runs `post` on another thread, which has to finish while this one has the lock.
    fn while_locked<T: Send>(&self, post: impl FnOnce() -> T + Send) -> T {
        let (sender, receiver) = mpsc::channel();
        let posted = std::thread::scope(|scope| {
            self.source.endpoint().driver.look(|_| {
                scope.spawn(move || sender.send(post()).is_ok());
                receiver.recv_timeout(PATIENCE)
            })
        });
        posted.expect("a post has waited for the lock")
    }
}

fn status<T>(result: Result<T>) -> Option<Status> {
    result.err().map(|cause| cause.status())
}

#[test]
fn posts_do_not_wait_for_the_lock_and_finish_in_order_with_no_further_call() {
    let pair = Pair::new();
    // The pauses find the endpoint's thread spinning, napping and asleep.
    for pause in [0, 100, 1_500, 30_000].repeat(3) {
        std::thread::sleep(Duration::from_micros(pause));
        let post = |byte: u8| pair.write_byte(byte.into(), byte.into(), Some(&[byte])).unwrap();
        let transfers: Vec<_> = pair.while_locked(|| (1..=200).map(post).collect());
        for byte in 1..=200 {
            let heard = pair.target.endpoint().receive_unless(&Deadline::after(PATIENCE), || false).unwrap();
            assert!(matches!(heard.event, PeerEvent::Message(bytes) if bytes == [byte]));
            assert_eq!(pair.target_byte(byte.into()), byte);
        }
        transfers.iter().for_each(|transfer| transfer.wait(&Deadline::after(PATIENCE)).unwrap());
    }
}

#[test]
fn limits_and_checks_hold_without_the_lock() {
    let pair = Pair::new();
    for notified in [MAX_PENDING_NOTIFICATIONS, 0] {
        let transfers: Vec<_> = pair.while_locked(|| {
            assert_eq!(status(pair.write_byte(0, LEN, None)), Some(Status::InvalidArgument));
            assert_eq!(
                status(pair.write_byte(0, 0, Some(&[0; MAX_NOTIFICATION_BYTES + 1]))),
                Some(Status::Limit)
            );
            let mut all: Vec<_> = (0..notified).map(|_| pair.write_byte(0, 0, Some(&[])).unwrap()).collect();
            assert_eq!(status(pair.write_byte(0, 0, Some(&[]))), Some(Status::QueueFull));
            all.extend((notified..MAX_TRANSFERS).map(|_| pair.write_byte(0, 0, None).unwrap()));
            assert_eq!(status(pair.write_byte(0, 0, None)), Some(Status::Limit));
            all
        });
        transfers.iter().for_each(|transfer| transfer.wait(&Deadline::after(PATIENCE)).unwrap());
    }
}

#[test]
fn later_calls_find_a_queued_post() {
    let (pair, deadline) = (Pair::new(), Deadline::after(PATIENCE));
    for at in 0..100 {
        let transfer = pair.while_locked(|| pair.write_byte(7, at, None).unwrap());
        transfer.cancel(&deadline).unwrap();
        let result = transfer.result().expect("a cancelled transfer has ended");
        assert_eq!(pair.target_byte(at), if result.is_ok() { 7 } else { 0 });
    }
    let transfer = pair.while_locked(|| pair.write_byte(7, LEN - 1, None).unwrap());
    let Pair { remote, source: _source, target: _target, _published } = pair;
    drop(remote);
    transfer.wait(&deadline).unwrap();
}

#[test]
fn a_queued_post_fails_if_its_memory_or_peer_has_gone_meanwhile() {
    for expected in [Status::InvalidHandle, Status::PeerLost] {
        let pair = Pair::new();
        let (local, peer) = (pair.source.usable_with(&pair.remote).unwrap(), pair.remote.peer.record().id);
        let transfer = pair.source.endpoint().driver.call(|engine| {
            let transfer = pair.write_byte(7, 0, None).unwrap();
            match expected {
                Status::PeerLost => engine.lose(peer, crate::error::error!(PeerLost, "it has died"), true),
                _ => engine.close_memory(local, std::time::Instant::now()),
            }
            transfer
        });
        assert_eq!(status(transfer.wait(&Deadline::after(PATIENCE))), Some(expected));
        assert_eq!(pair.target_byte(0), 0);
    }
}

#[test]
fn a_post_does_no_work_for_other_peers_but_notices_that_its_own_has_gone() {
    let (pair, other) = (Pair::new(), Pair::new());
    let endpoint = pair.source.endpoint();
    endpoint.driver.stop();
    let caller = other.target.endpoint().add_peer(endpoint.address().clone()).unwrap();
    let unpublished = caller.open("none").unwrap();
    let post_later = || {
        std::thread::sleep(Duration::from_millis(2));
        pair.write_byte(7, 0, None).unwrap()
    };
    (0..50).for_each(|_| drop(post_later()));
    assert!(unpublished.result().is_none());
    assert_eq!(pair.target_byte(0), 7);

    pair.target.endpoint().find_peer("near").unwrap().remove().unwrap();
    assert_eq!(post_later().result().and_then(status), Some(Status::PeerLost));
}
