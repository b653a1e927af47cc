//! The safe API, used as a program would. What must not compile is shown in its documentation.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::rc::Rc;
use std::sync::OnceLock;
use std::thread;
use std::time::Duration;

use adverb::{
    Access, Buffer, Completion, CompletionKind, CompletionQueue, CqConfig, Device, Pieces, ProtectionDomain,
    QpConfig, QpQueues, QpType, QueuePair, Receive, Region, Remote, Request, Source, SrqConfig, Status,
};
use static_assertions::{assert_impl_all, assert_not_impl_any};

// Handles go anywhere. Whatever posts or polls has one owner, and a ring is as mobile as its items.
assert_impl_all!(Device: Send, Sync);
assert_impl_all!(Region: Send, Sync);
assert_impl_all!(QueuePair: Send, Sync);
assert_impl_all!(CompletionQueue: Send, Sync);
assert_not_impl_any!(QueuePair: Clone);
assert_not_impl_any!(CompletionQueue: Clone);
assert_not_impl_any!(adverb::SendQueue: Clone);
assert_not_impl_any!(adverb::RecvQueue: Clone);
assert_not_impl_any!(adverb::SharedReceiveQueue: Clone);
assert_not_impl_any!(adverb::xsk::Socket: Sync, Clone);
assert_not_impl_any!(adverb::queue::Producer<Rc<()>>: Send);
assert_not_impl_any!(adverb::queue::Consumer<Rc<()>>: Send);
assert_not_impl_any!(adverb::queue::Producer<u8>: Sync, Clone);
assert_not_impl_any!(adverb::queue::Consumer<u8>: Sync, Clone);

const PATIENCE: Duration = Duration::from_secs(60);
const MEMORY: usize = 1 << 16;

thread_local! {
    static ALLOCATIONS: Cell<u64> = const { Cell::new(0) };
}

struct Counting;

// SAFETY: both calls go to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promise is the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise is the same.
        unsafe { System.dealloc(start, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

struct Side {
    pd: ProtectionDomain,
    cq: CompletionQueue,
    qp: QueuePair,
    region: Region,
}

fn open(options: &str, configure: fn(&mut QpConfig)) -> Side {
    let device = Device::open(&format!("udp:127.0.0.1{options}")).unwrap();
    let (pd, cq) = (device.create_pd().unwrap(), device.create_cq(&CqConfig::default()).unwrap());
    let mut config = QpConfig::default();
    configure(&mut config);
    let qp = pd.create_qp(&config, &cq).unwrap();
    let region = pd.register(&vec![0; MEMORY].into(), Access::all()).unwrap();
    Side { pd, cq, qp, region }
}

fn connect(a: &QueuePair, b: &QueuePair) {
    a.connect(&b.endpoint().unwrap()).unwrap();
    b.connect(&a.endpoint().unwrap()).unwrap();
}

fn connected(options: &str, configure: fn(&mut QpConfig)) -> (Side, Side) {
    let (a, b) = (open(options, configure), open(options, configure));
    connect(&a.qp, &b.qp);
    (a, b)
}

#[track_caller]
fn success(cq: &mut CompletionQueue) -> Completion {
    let completion = cq.wait(PATIENCE).unwrap();
    assert_eq!(completion.status, Status::SUCCESS);
    completion
}

fn pattern(length: usize) -> Vec<u8> {
    (0..length).map(|index| (index % 251) as u8).collect()
}

#[test]
fn each_request_does_what_it_says() {
    let (mut a, mut b) = connected("", |config| (config.max_send_sges, config.max_recv_sges) = (2, 2));
    let (bytes, there) = (pattern(9000), Remote::from_bytes(&b.region.remote().to_bytes()));
    a.region.write(0, &bytes);
    let scattered = [b.region.piece(100..9000), b.region.piece(..100)];
    let receives =
        [Receive::new(&scattered), Receive::new(b.region.piece(9000..9003)), Receive::new(Pieces::NONE)];
    b.qp.post_recv(&receives).unwrap();
    let word = there.offset(10_000 + b.region.as_ptr().align_offset(8) as u64);
    let fetched = 10_000 + a.region.as_ptr().align_offset(8);
    a.qp.post_send(&[
        Request::send(a.region.piece(..9000)),
        Request::send_with_immediate(Source::inline_list(&[b"a", b"bc"]), 5),
        Request::write_with_immediate(a.region.piece(..9000), there.offset(20_000), 6),
        Request::read(a.region.piece(20_000..29_000), there.offset(20_000)),
        Request::fetch_add(a.region.piece(fetched..fetched + 8), word, 42),
        Request::compare_swap(a.region.piece(fetched..fetched + 8), word, 42, 7).fenced().id(9).signaled(),
    ])
    .unwrap();

    let last = success(&mut a.cq);
    assert_eq!((last.id, last.kind), (9, CompletionKind::COMPARE_SWAP));
    let arrivals = [(); 3].map(|()| success(&mut b.cq));
    assert_eq!(arrivals.map(|arrival| arrival.length), [9000, 3, 9000]);
    assert_eq!((arrivals[1].immediate, arrivals[2].immediate), (5, 6));
    assert_eq!(b.region.to_vec(..9003), [&bytes[8900..], &bytes[..8900], b"abc"].concat());
    assert_eq!(a.region.to_vec(20_000..29_000), bytes);
    assert_eq!(a.region.load_u64(fetched), 42);
    assert_eq!(b.region.load_u64((word.address - there.address) as usize), 7);
}

#[test]
fn a_datagram_needs_a_destination_in_its_own_domain_and_can_land_in_a_shared_queue() {
    let datagrams = |config: &mut QpConfig| config.qp_type = QpType::Ud;
    let (mut a, mut b) = (open("", datagrams), open("", datagrams));
    let mut srq = b.pd.create_srq(&SrqConfig::default()).unwrap();
    let queues = QpQueues { send_cq: &b.cq, recv_cq: &b.cq, srq: Some(&srq) };
    let receiver = b.pd.create_qp(b.qp.config(), queues).unwrap();
    srq.post_recv(&[Receive::new(&b.region).id(3)]).unwrap();
    let peer = receiver.endpoint().unwrap();
    let [own, foreign] = [&a.pd, &b.pd].map(|pd| pd.create_address_handle(&peer).unwrap());

    let hello = Request::send(Source::inline(b"hello"));
    for (wrong, words) in
        [(hello, "needs a destination"), (hello.to(&foreign, peer.qpn, peer.qkey), "another")]
    {
        assert!(a.qp.post_send(&[wrong]).unwrap_err().error.message().contains(words));
    }
    a.qp.post_send(&[hello.to(&own, peer.qpn, peer.qkey)]).unwrap();
    assert_eq!((success(&mut b.cq).id, b.region.to_vec(40..45)), (3, b"hello".to_vec()));
}

#[test]
fn a_long_batch_says_how_much_of_it_was_posted() {
    let (mut a, _b) = connected("", |config| (config.recv_depth, config.max_recv_sges) = (128, 8));
    let list = [a.region.piece(..1); 300];
    let mut receives = vec![Receive::new(&list[..8]); 200];
    receives[70] = Receive::new(&list);
    let failure = a.qp.post_recv(&receives).unwrap_err();
    assert_eq!((failure.posted, failure.error.errno()), (70, libc::EINVAL));
    let failure = a.qp.post_recv(&receives[71..]).unwrap_err();
    assert_eq!((failure.posted, failure.error.errno()), (58, libc::ENOMEM));
}

#[test]
fn memory_that_was_taken_back_is_not_touched_by_a_request_or_a_peer() {
    for by_peer in [false, true] {
        let (mut a, mut b) = connected("", |_| ());
        let mut buffer = Buffer::from(vec![0; 8]);
        let region = b.pd.register(&buffer, Access::all()).unwrap();
        b.qp.post_recv(&[Receive::new(&region)]).unwrap();
        let (ones, remote) = (Source::inline(&[1; 8]), region.remote());
        assert!(buffer.get_mut().is_none());
        drop(region);
        let bytes = buffer.get_mut().unwrap();
        a.qp.post_send(&[if by_peer { Request::write(ones, remote) } else { Request::send(ones) }]).unwrap();
        let expected = if by_peer { Status::REMOTE_ACCESS } else { Status::REMOTE_OPERATION };
        assert_eq!(a.cq.wait(PATIENCE).unwrap().status, expected);
        assert_eq!(bytes, [0; 8]);
    }
}

#[test]
fn a_forgotten_region_keeps_its_memory_shared() {
    let (side, buffer) = (open("", |_| ()), Buffer::from(vec![0; 8]));
    std::mem::forget(side.pd.register(&buffer, Access::all()).unwrap());
    assert!(buffer.into_vec().is_err());
}

#[test]
fn ranges_outside_a_buffer_panic() {
    let buffer = Buffer::from(vec![0; 16]).part(..8);
    let misuses: [fn(&Buffer); 6] = [
        |buffer| buffer.write(7, &[0; 2]),
        |buffer| buffer.read(usize::MAX, &mut [0; 2]),
        |buffer| _ = buffer.load_u8(8),
        |buffer| _ = buffer.load_u64(1),
        |buffer| _ = buffer.part(..=usize::MAX),
        |buffer| _ = buffer.to_vec(9..),
    ];
    for misuse in misuses {
        assert!(std::panic::catch_unwind(|| misuse(&buffer)).is_err());
    }
}

#[test]
fn a_write_is_whole_once_its_last_byte_has_come() {
    const ROUNDS: u8 = 30;
    const LENGTH: usize = MEMORY - 3;
    let (mut a, mut b) = connected("", |config| config.signal_all = true);
    let (at_a, at_b) = (a.region.remote(), b.region.remote());
    assert_eq!(b.region.wait_for_byte(0, 1, Duration::ZERO).unwrap_err().errno(), libc::ETIMEDOUT);
    thread::scope(|threads| {
        threads.spawn(|| {
            for round in 1..=ROUNDS {
                b.region.wait_for_byte(LENGTH - 1, round, PATIENCE).unwrap();
                assert!(b.region.to_vec(..LENGTH).iter().all(|&byte| byte == round));
                b.qp.post_send(&[Request::write(Source::inline(&[round]), at_a.offset(LENGTH as u64))])
                    .unwrap();
            }
        });
        for round in 1..=ROUNDS {
            a.region.write(0, &[round; LENGTH]);
            a.qp.post_send(&[Request::write(a.region.piece(..LENGTH), at_b)]).unwrap();
            success(&mut a.cq);
            a.region.wait_for_byte(LENGTH, round, PATIENCE).unwrap();
        }
    });
}

#[test]
fn threads_post_sends_and_receives_while_others_poll() {
    const MESSAGES: u64 = 2000;
    fn until_there_is_room(mut post: impl FnMut() -> Result<(), adverb::PostError>) {
        let started = std::time::Instant::now();
        while let Err(failure) = post() {
            assert!(failure.error.errno() == libc::ENOMEM && started.elapsed() < PATIENCE, "{failure}");
            thread::yield_now();
        }
    }
    let (mut a, mut b) = connected("", |config| config.signal_all = true);
    let ((mut sends, _), (_, mut receives), inbox) = (a.qp.split(), b.qp.split(), &b.region);
    thread::scope(|threads| {
        threads.spawn(|| {
            for id in 0..MESSAGES {
                until_there_is_room(|| {
                    sends.post_send(&[Request::send(Source::inline(&id.to_le_bytes())).id(id)])
                });
            }
        });
        threads.spawn(|| {
            for (id, at) in (0..MESSAGES).zip((0..).step_by(8)) {
                until_there_is_room(|| receives.post_recv(&[Receive::new(inbox.piece(at..at + 8)).id(id)]));
            }
        });
        for cq in [&mut a.cq, &mut b.cq] {
            threads.spawn(|| (0..MESSAGES).for_each(|id| assert_eq!(success(cq).id, id)));
        }
    });
    assert_eq!(
        inbox.to_vec(..8 * MESSAGES as usize),
        Vec::from_iter((0..MESSAGES).flat_map(u64::to_le_bytes))
    );
}

#[test]
fn nothing_is_allocated_from_post_to_completion() {
    // Without progress threads, all the work is this thread's.
    let (mut a, mut b) = connected(",progress=off", |_| ());
    let before = ALLOCATIONS.get();
    for _ in 0..100 {
        b.qp.post_recv(&[Receive::new(&b.region)]).unwrap();
        let (piece, there) = (a.region.piece(..5000), b.region.remote());
        let requests =
            [Request::write(piece, there), Request::send(piece), Request::read(piece, there).signaled()];
        a.qp.post_send(&requests).unwrap();
        a.qp.post_send(&[Request::send(Source::inline(&[0; 1000]))]).unwrap_err();
        let (mut completed, mut done, started) = (0, [Completion::default()], std::time::Instant::now());
        while completed < 2 {
            completed += a.cq.poll(&mut done).unwrap() + b.cq.poll(&mut done).unwrap();
            assert!(done[0].status == Status::SUCCESS && started.elapsed() < PATIENCE);
        }
    }
    assert_eq!(ALLOCATIONS.get(), before);
    assert!(before > 0);
}

/// No test beside it may start a program, whose process would hold the port for a moment.
#[test]
fn a_device_that_is_opened_while_another_closes_gets_its_port() {
    let [.., high, low] = std::process::id().to_be_bytes();
    let open = || Device::open(&format!("udp:127.{}.{low}.1", high | 0x80)).unwrap();
    for _ in 0..20 {
        let (first, task) = (open(), OnceLock::new());
        let own_task =
            || std::path::Path::new("/proc").join(std::fs::read_link("/proc/thread-self").unwrap());
        thread::scope(|scope| {
            scope.spawn(|| {
                task.set(own_task().join("wchan")).unwrap();
                drop(first);
            });
            // A close sleeps while it ends its threads, and so is known to have begun.
            let is_closing =
                |path| std::fs::read_to_string(path).map_or(true, |place| place.contains("futex"));
            while !task.get().is_some_and(is_closing) {
                thread::yield_now();
            }
            assert_eq!(open().info().udp_port, 4791);
        });
    }
}
