use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{Sender, channel};
use std::time::Duration;

use super::*;
use crate::error::Status;
use crate::sync::wait::Deadline;

const PATIENCE: Duration = Duration::from_secs(20);

fn stream() -> Arc<Stream> {
    Stream::new(Device::cpu(), PATIENCE).unwrap()
}

/// Blocks the stream until the result is dropped.
fn stall(stream: &Arc<Stream>) -> Sender<()> {
    let (release, released) = channel();
    stream.launch_host(move || _ = released.recv_timeout(PATIENCE)).unwrap();
    release
}

fn filled(len: usize, byte: u8) -> Span {
    let span = Span::whole(Storage::idle(Device::cpu(), len).unwrap());
    // SAFETY: the storage is new, idle and that long.
    unsafe { (span.address() as *mut u8).write_bytes(byte, len) };
    span
}

fn first_byte(span: &Span) -> u8 {
    span.begin_on_host(Access::Read, &Deadline::after(PATIENCE)).unwrap();
    // SAFETY: no work writes it any more.
    unsafe { *(span.address() as *const u8) }
}

#[test]
fn memory_freed_while_a_stream_reads_it_is_not_handed_out() {
    let (reader, source, copy) = (stream(), filled(77_000, 1), filled(77_000, 0));
    let stalled = stall(&reader);
    reader.copy(&source, &copy).unwrap();
    drop(source);
    let _successor = filled(77_000, 2);
    drop(stalled);
    assert_eq!(first_byte(&copy), 1);
}

#[test]
fn a_second_stream_waits_for_the_first_ones_write() {
    let (first, second) = (stream(), stream());
    let (source, middle, end) = (filled(64, 7), filled(64, 0), filled(64, 0));
    let stalled = stall(&first);
    first.copy(&source, &middle).unwrap();
    second.copy(&middle, &end).unwrap();
    let early = second.synchronize(&Deadline::after(Duration::from_millis(20)));
    assert_eq!(early.unwrap_err().status(), Status::Timeout);
    drop(stalled);
    assert_eq!(first_byte(&end), 7);
}

#[test]
fn borrowed_memory_is_released_after_its_last_use() {
    let (stream, backing, copy) = (stream(), filled(64, 9), filled(64, 0));
    let (released, target) = (Arc::new(AtomicBool::new(false)), copy.clone());
    let flag = Arc::clone(&released);
    let release = Box::new(move || flag.store(target.storage.is_free_for(Access::Read), Ordering::SeqCst));
    // SAFETY: `backing` outlives the release.
    let borrowed =
        unsafe { Storage::borrowed(Device::cpu(), MemoryKind::Host, backing.address(), 64, Some(release)) };
    stream.launch_host(|| std::thread::sleep(Duration::from_millis(20))).unwrap();
    stream.copy(&Span::whole(borrowed), &copy).unwrap();
    assert!(released.load(Ordering::SeqCst));
}

#[test]
fn a_write_does_not_hide_work_that_was_enqueued_meanwhile() {
    for access in [Access::Read, Access::Write] {
        let (slow, quick, span) = (stream(), stream(), filled(64, 0));
        let stalled = stall(&slow);
        let meanwhile = |_: Queue| slow.enqueue(&[(&span.storage, access)], |_| Ok(()));
        quick.enqueue(&[(&span.storage, Access::Write)], meanwhile).unwrap();
        assert!(!span.storage.is_free_for(Access::Write), "{access:?}");
        drop(stalled);
        span.storage.wait_for_streams(Access::Write, &Deadline::after(PATIENCE)).unwrap();
    }
}

#[test]
fn a_write_whose_wait_timed_out_does_not_hide_what_it_waited_for() {
    let (slow, impatient) = (stream(), Stream::new(Device::cpu(), Duration::from_millis(1)).unwrap());
    let (source, copy) = (filled(64, 1), filled(64, 0));
    let _stalled = stall(&slow);
    slow.copy(&source, &copy).unwrap();
    impatient.enqueue(&[(&source.storage, Access::Write)], |_| Ok(())).unwrap();
    let soon = Deadline::after(Duration::from_millis(50));
    assert_eq!(impatient.synchronize(&soon).unwrap_err().status(), Status::Timeout);
    assert!(!source.storage.is_free_for(Access::Write));
}

#[test]
fn work_that_is_reported_late_does_not_shorten_a_wait() {
    let stream = stream();
    let early = stream.enqueue_marked(std::iter::empty(), true, |_| Ok(())).unwrap();
    let _stalled = stall(&stream);
    let late = stream.enqueue_marked(std::iter::empty(), true, |_| Ok(())).unwrap();
    for access in [Access::Read, Access::Write] {
        let mut hazards = hazard::Hazards::default();
        [&late, &early].into_iter().for_each(|work| hazards.record(access, work, &[]));
        assert!(!hazards.is_free_for(Access::Write, None), "{access:?}");
    }
}

#[test]
fn a_write_stands_for_just_the_work_that_it_awaited() {
    let (other, writer) = (stream(), stream());
    let work_on = |stream: &Arc<Stream>| stream.enqueue_marked(std::iter::empty(), true, |_| Ok(())).unwrap();
    let (_stalled, early) = (stall(&other), work_on(&other));
    let (_stalled_again, late) = (stall(&other), work_on(&other));
    let write = work_on(&writer);
    writer.synchronize(&Deadline::after(PATIENCE)).unwrap();
    for access in [Access::Read, Access::Write] {
        for (used, awaited, is_covered) in
            [(&early, &late, true), (&late, &late, true), (&late, &early, false)]
        {
            let mut hazards = hazard::Hazards::default();
            hazards.record(access, used, &[]);
            hazards.record(Access::Write, &write, std::slice::from_ref(awaited));
            assert_eq!(hazards.is_free_for(Access::Write, None), is_covered, "{access:?}");
        }
    }
}

#[test]
fn a_shortage_is_not_blamed_on_a_stream_that_failed_earlier() {
    let (failing, span) = (stream(), filled(555_000, 0));
    let stalled = stall(&failing);
    let fail = |queue: Queue| match queue {
        Queue::Cpu(queue) => queue.push(|| Err(crate::error::error!(Device, "a job has failed"))),
        Queue::Cuda(_) => unreachable!(),
    };
    failing.enqueue(&[(&span.storage, Access::Write)], fail).unwrap();
    drop(span);
    // The pool waits for the freed block meanwhile.
    std::thread::spawn(move || {
        std::thread::sleep(Duration::from_millis(100));
        drop(stalled);
    });
    assert_eq!(Storage::idle(Device::cpu(), 1 << 46).err().unwrap().status(), Status::OutOfMemory);
    assert_eq!(failing.synchronize(&Deadline::after(PATIENCE)).unwrap_err().status(), Status::Device);
}

#[test]
fn more_than_the_machine_has_is_an_error() {
    assert_eq!(Storage::idle(Device::cpu(), 1 << 46).err().unwrap().status(), Status::OutOfMemory);
}

#[test]
fn brief_kernels_run_in_order_on_the_thread_that_offers() {
    let (queue, (sender, runs)) = (Arc::new(cpu::JobQueue::default()), channel());
    let push = |number: u32, cost: i64| {
        let sender = sender.clone();
        let job = move || {
            sender.send((number, std::thread::current().id())).unwrap();
            Ok(())
        };
        queue.push_kernel(cost, job).unwrap();
    };
    let finish = || queue.wait(queue.last_ticket(), &Deadline::after(PATIENCE)).unwrap();
    let ran =
        || Vec::from_iter(runs.try_iter().map(|(number, on)| (number, on == std::thread::current().id())));
    let (brief, long) = (1 << 24, 1 << 40);

    let offer = queue.offer_to_work();
    [(0, 1), (1, brief), (2, 1)].into_iter().for_each(|(number, cost)| push(number, cost));
    assert_eq!(ran(), [(0, true)]);
    drop(offer);
    assert_eq!(ran(), [(1, true), (2, true)]);

    let offer = queue.offer_to_work();
    push(3, brief);
    finish();
    assert_eq!(ran(), [(3, true)], "a wait does not need the offer to end");
    push(4, brief);
    push(5, long);
    drop(offer);
    finish();
    push(6, brief);
    finish();
    assert_eq!(ran(), [(4, false), (5, false), (6, false)]);
}

#[test]
fn kernels_from_many_threads_never_overlap_or_get_left_behind() {
    let (queue, is_running) = (Arc::new(cpu::JobQueue::default()), Arc::new(AtomicBool::new(false)));
    let push_many = |seed| {
        let mut rng = fastrand::Rng::with_seed(seed);
        for _ in 0..2000 {
            let offer = rng.bool().then(|| queue.offer_to_work());
            for _ in 0..rng.u8(1..4) {
                let is_running = Arc::clone(&is_running);
                let job = move || {
                    assert!(!is_running.swap(true, Ordering::SeqCst));
                    std::thread::yield_now();
                    is_running.store(false, Ordering::SeqCst);
                    Ok(())
                };
                queue.push_kernel(1 << rng.u8(20..29), job).unwrap();
            }
            drop(offer);
            let ticket = queue.last_ticket();
            assert!(Deadline::after(PATIENCE).poll(|| Ok(queue.is_past(ticket))).unwrap());
        }
    };
    std::thread::scope(|scope| (0..3).for_each(|seed| _ = scope.spawn(move || push_many(seed))));
    queue.check_health().unwrap();
}
