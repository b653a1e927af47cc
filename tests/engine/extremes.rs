//! The longest message, and the smallest usual socket buffer.

use adverb::{Access, Buffer, Receive, Request};

use crate::rig::{Host, alone, connect, noise, succeed};

/// SENDs `size` bytes, READs them back, and WRITEs others, comparing every byte.
fn move_every_way(name: &str, size: usize) -> [Host; 2] {
    const BLOCK: usize = 1 << 20;
    let hosts = Host::pair(name);
    let [mut a, mut b] = connect(&hosts);
    let [local, remote] =
        hosts.each_ref().map(|host| host.pd.register(&Buffer::new(size).unwrap(), Access::all()).unwrap());
    // Each block is another window on the noise, so one that lands in the wrong place shows.
    let (noise, mut copy) = (noise(7, 2 * BLOCK), vec![0; BLOCK]);
    let block = |round: usize, offset: usize| &noise[round * 4096 + offset / BLOCK..][..BLOCK];
    let rounds = [
        (Request::send(&local), &local, &remote),
        (Request::read(&local, remote.remote()), &remote, &local),
        (Request::write(&local, remote.remote()), &local, &remote),
    ];
    b.qp.post_recv(&[Receive::new(&remote)]).unwrap();
    for (round, (request, from, to)) in rounds.into_iter().enumerate() {
        (0..size).step_by(BLOCK).for_each(|offset| from.write(offset, block(round, offset)));
        a.qp.post_send(&[request.signaled()]).unwrap();
        assert_eq!(succeed(&mut a.cq).length as usize, size);
        for offset in (0..size).step_by(BLOCK) {
            to.read(offset, &mut copy);
            assert!(copy == block(round, offset), "round {round}, offset {offset}");
        }
    }
    assert_eq!(succeed(&mut b.cq).length as usize, size);
    hosts
}

#[test]
fn a_message_may_have_a_gibibyte() {
    let _turn = alone();
    move_every_way("udp:127.0.0.1", 1 << 30);
}

#[test]
fn large_messages_flow_through_a_socket_buffer_of_208_kib_without_overflowing_it() {
    let _turn = alone();
    for options in ["", ",gso=off", ",gso=off,mtu=1024", ",gso=off,mtu=256"] {
        for host in move_every_way(&format!("udp:127.0.0.1,buffer=212992{options}"), 16 << 20) {
            assert!(host.device.info().description.contains("208 KiB"));
            let counters = host.device.counters().unwrap();
            assert!(counters.dropped_overflow * 100 <= counters.packets_received, "{options}: {counters:?}");
        }
    }
}
