//! Nothing is allocated from post to completion, on the program's thread or on the library's.

use std::fs;

use adverb::{Receive, Request, Source};

use crate::heap;
use crate::rig::{Host, LINKS, alone, connect, noise, succeed};

/// A thread allocates while it starts, so this waits until each of the others has gone to sleep once.
fn await_thread_starts() {
    let own = fs::canonicalize("/proc/thread-self").unwrap();
    for thread in fs::read_dir("/proc/self/task").unwrap().map(|entry| entry.unwrap().path()) {
        let is_running = || fs::read_to_string(thread.join("stat")).is_ok_and(|stat| stat.contains(") R "));
        while thread.file_name() != own.file_name() && is_running() {
            std::thread::sleep(std::time::Duration::from_millis(1));
        }
    }
}

fn exchange_without_allocating(hosts: &[Host; 2]) {
    let [mut a, mut b] = connect(hosts);
    let [local, remote] = hosts.each_ref().map(|host| host.region(noise(1, 100_000)));
    let mut round = || {
        let requests = [
            Request::send(Source::inline(b"inline")),
            Request::send_with_immediate(&local, 1),
            Request::write(&local, remote.remote()),
            Request::write_with_immediate(local.piece(..9), remote.remote(), 2),
            Request::read(&local, remote.remote()),
            Request::fetch_add(local.piece(..8), remote.remote(), 1),
            Request::compare_swap(local.piece(..8), remote.remote(), 1, 2).signaled(),
        ];
        // The receives come late, and `b` is left to its progress thread, so RNR and retransmission run too.
        a.qp.post_send(&requests).unwrap();
        std::thread::sleep(std::time::Duration::from_millis(3));
        b.qp.post_recv(&[Receive::new(&remote); 3]).unwrap();
        succeed(&mut a.cq);
        assert_eq!([(); 3].map(|()| succeed(&mut b.cq).immediate), [0, 1, 2]);
    };
    // An shm link takes in its peer's ring with the first packet.
    round();
    await_thread_starts();
    assert_eq!(heap::measure(|| (0..50).for_each(|_| round())), (0, 0), "{}", hosts[0].device.info().name);
    assert!(a.qp.counters().unwrap().retransmissions > 0);
}

#[test]
fn the_data_path_allocates_nothing() {
    let _turn = alone();
    assert_eq!(heap::measure(|| drop(std::hint::black_box(Box::new(1)))), (2, 0), "the counter counts");
    LINKS.into_iter().for_each(|name| exchange_without_allocating(&Host::pair(name)));
}

#[test]
fn nor_does_it_under_loss_and_reordering() {
    let _turn = alone();
    for wire in ["auto", "roce"] {
        let hosts = Host::pair(&format!("udp:127.0.0.1,wire={wire},drop=5,reorder=5,seed=1"));
        exchange_without_allocating(&hosts);
    }
}

#[test]
fn nor_does_it_on_xdp() {
    let _turn = alone();
    let Some(namespaces) = test_support::Namespace::pair(9000) else { return };
    let hosts = namespaces.each_ref().map(|namespace| namespace.run(|| Host::open("xdp:v0")));
    exchange_without_allocating(&hosts);
}
