//! One device under several threads at once.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use adverb::{Receive, Request, Source};
use rustix::time::{ClockId, clock_gettime};

use crate::rig::{Host, LINKS, PATIENCE, alone, connect, noise, succeed};

#[test]
fn four_threads_use_their_own_queues_while_memory_is_registered() {
    let _turn = alone();
    for name in LINKS {
        let (hosts, done, registered) = (&Host::pair(name), &AtomicBool::new(false), &AtomicU64::new(0));
        let converse = |seed: u64| {
            let [mut a, mut b] = connect(hosts);
            for round in 0..150 {
                let message = noise(seed << 32 | round, 1 + round as usize * 331);
                let (from, back) =
                    (hosts[0].region(message.clone()), hosts[0].region(vec![0; message.len()]));
                let to = hosts[1].region(vec![0; message.len()]);
                b.qp.post_recv(&[Receive::new(&to).id(round)]).unwrap();
                a.qp.post_send(&[
                    Request::send(&from),
                    Request::read(&back, to.remote()).id(round).signaled(),
                ])
                .unwrap();
                assert_eq!((succeed(&mut b.cq).id, succeed(&mut a.cq).id), (round, round));
                assert!(to.to_vec(..) == message && back.to_vec(..) == message);
            }
        };
        thread::scope(|scope| {
            // Holding ever more regions makes their table grow under the traffic.
            scope.spawn(|| {
                let (mut regions, give_up) = (Vec::new(), Instant::now() + PATIENCE);
                while !done.load(Relaxed) && Instant::now() < give_up {
                    regions.extend(hosts.each_ref().map(|host| host.region(vec![0; 8])));
                    regions.truncate(if regions.len() > 10_000 { 0 } else { usize::MAX });
                    registered.fetch_add(1, Relaxed);
                    thread::yield_now();
                }
            });
            let outcomes =
                [1, 2, 3, 4].map(|seed| scope.spawn(move || converse(seed))).map(|thread| thread.join());
            done.store(true, Relaxed);
            assert!(outcomes.iter().all(Result::is_ok));
        });
        assert!(registered.load(Relaxed) > 0);
    }
}

/// Repeats a post while its queue is full.
fn post_patiently(mut post: impl FnMut() -> Result<(), adverb::PostError>) {
    let give_up = Instant::now() + PATIENCE;
    while let Err(refusal) = post() {
        assert!(refusal.error.errno() == libc::ENOMEM && Instant::now() < give_up, "{refusal}");
        thread::yield_now();
    }
}

#[test]
fn on_each_side_one_thread_posts_while_another_polls() {
    const MESSAGES: u64 = 20_000;
    let _turn = alone();
    for name in LINKS {
        let hosts = Host::pair(name);
        let ([mut a, mut b], slots) = (connect(&hosts), hosts[1].region(vec![0; 8 * MESSAGES as usize]));
        thread::scope(|scope| {
            scope.spawn(|| {
                for id in 0..MESSAGES {
                    let bytes = id.to_ne_bytes();
                    post_patiently(|| {
                        a.qp.post_send(&[Request::send(Source::inline(&bytes)).id(id).signaled()])
                    });
                }
            });
            scope.spawn(|| (0..MESSAGES).for_each(|id| assert_eq!(succeed(&mut a.cq).id, id)));
            scope.spawn(|| {
                for id in 0..MESSAGES {
                    let slot = slots.piece(8 * id as usize..8 * (id as usize + 1));
                    post_patiently(|| b.qp.post_recv(&[Receive::new(slot).id(id)]));
                }
            });
            for id in 0..MESSAGES {
                assert_eq!((succeed(&mut b.cq).id, slots.load_u64(8 * id as usize)), (id, id));
            }
        });
    }
}

#[test]
fn a_long_wait_leaves_the_core_and_still_serves_the_peer() {
    const WAIT: Duration = Duration::from_millis(300);
    let _turn = alone();
    let used = || Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap();
    for (name, options) in LINKS.into_iter().flat_map(|name| [(name, ""), (name, ",progress=off")]) {
        let hosts = [Host::open(name), Host::open(&format!("{name}{options}"))];
        let [mut a, mut b] = connect(&hosts);
        let [from, to] = [1, 0].map(|side| hosts[1 - side].region(noise(side as u64, 1 << 16)));
        b.qp.post_recv(&[Receive::new(&to)]).unwrap();
        thread::scope(|threads| {
            threads.spawn(|| {
                thread::sleep(WAIT);
                a.qp.post_send(&[Request::send(&from).signaled()]).unwrap();
                succeed(&mut a.cq);
            });
            let before = used();
            succeed(&mut b.cq);
            assert!(used() - before < WAIT / 4, "{name}{options} spun for {:?}", used() - before);
        });
        assert!(from.to_vec(..) == to.to_vec(..));
    }
}
