//! SEND, WRITE and READ on reliable connections deliver the right bytes and no others.

use adverb::{Access, Arena, CompletionFlags, CompletionKind, Op, QpConfig, SendFlags, Sge};

use crate::buffer::{Buffer, pattern};
use crate::rig::{Hosts, Needs, Side, with};
use crate::work::Work;

cases! {
    every_operation_at_every_size_and_mtu [],
    large_messages [],
    empty_lists [],
    scatter_and_gather [],
    inline_data_is_copied_while_posting [],
    inline_sends_gather [],
    a_region_may_have_another_address [],
    an_arena_is_registered_once_and_carved [],
    two_queue_pairs_of_one_device_connect [ENDPOINTS],
    counters_count_packets_and_bytes [COUNTERS],
}

/// Bytes around each message that must stay blank. It is odd, so that nothing is aligned.
const MARGIN: usize = 13;
const IMMEDIATE: u32 = 0x0102_0304;

/// Those that move data and that the devices have.
pub fn operations(hosts: &Hosts<'_>) -> Vec<Op> {
    let all = [Op::SEND, Op::WRITE, Op::READ, Op::SEND_WITH_IMMEDIATE, Op::WRITE_WITH_IMMEDIATE];
    all.into_iter().filter(|op| !op.has_immediate() || hosts.have(Needs::IMMEDIATE)).collect()
}

/// Moves messages of each size with `op`, and checks every byte and both sides' completions.
pub fn transfer(a: &Side<'_>, b: &Side<'_>, op: Op, sizes: &[usize]) {
    let room = sizes.iter().max().unwrap() + 2 * MARGIN;
    let (local, remote) = (a.host.buffer(room), b.host.buffer(room));
    let (from, to) = if op == Op::READ { (&remote, &local) } else { (&local, &remote) };
    for &size in sizes {
        let (what, data) = (format!("{op:?} of {size} bytes"), pattern(size, size));
        from.write(MARGIN, &data);
        to.clear();
        let takes_receive = op.is_send() || op.has_immediate();
        if takes_receive {
            b.expect(size, remote.sge(MARGIN, room - MARGIN));
        }
        let sent =
            a.run(Work::new(op, local.sge(MARGIN, size)).at(&remote, MARGIN).immediate(IMMEDIATE).id(size));
        let (sent_kind, received_kind) = match op {
            Op::READ => (CompletionKind::READ, None),
            Op::WRITE | Op::WRITE_WITH_IMMEDIATE => (CompletionKind::WRITE, Some(CompletionKind::RECV_WRITE)),
            _ => (CompletionKind::SEND, Some(CompletionKind::RECV)),
        };
        assert_eq!(sent.kind, sent_kind, "{what}");
        if takes_receive {
            let received = b.received(size);
            assert_eq!((Some(received.kind), received.length as usize), (received_kind, size), "{what}");
            let immediate = received.flags.contains(CompletionFlags::IMMEDIATE).then_some(received.immediate);
            assert_eq!(immediate, op.has_immediate().then_some(IMMEDIATE), "{what}");
        } else if op == Op::READ {
            assert_eq!(sent.length as usize, size, "{what}");
        } else {
            a.ping(b);
        }
        to.assert_holds_only(MARGIN, &data, &what);
    }
}

fn every_operation_at_every_size_and_mtu(hosts: &Hosts<'_>) {
    for mtu in [256, 512, 1024, 2048, 4096].into_iter().filter(|&mtu| mtu <= hosts.mtu()) {
        // Only one side has the cap, since the path takes the smaller of the two.
        let capped = hosts.a.side(&with(|config: &mut QpConfig| config.mtu = mtu as u32));
        let (a, b) = hosts.join(capped, hosts.b.side(&QpConfig::default()));
        if hosts.have(Needs::ENDPOINTS) {
            assert_eq!([&a, &b].map(|side| side.qp.query().unwrap().mtu), [Some(mtu as u32); 2]);
        }
        let sizes = [0, 1, 2, 3, 4, 5, mtu - 1, mtu, mtu + 1, 2 * mtu - 1, 2 * mtu, 2 * mtu + 1, 3 * mtu + 2];
        for op in operations(hosts) {
            transfer(&a, &b, op, &sizes);
        }
    }
}

fn large_messages(hosts: &Hosts<'_>) {
    let (a, b) = hosts.pair();
    for op in [Op::SEND, Op::WRITE, Op::READ] {
        transfer(&a, &b, op, &[65_536, (1 << 20) + 3]);
        transfer(&b, &a, op, &[200_001]);
    }
}

fn empty_lists(hosts: &Hosts<'_>) {
    let (a, b) = hosts.pair();
    let remote = hosts.b.buffer(8);
    // iWARP's READ names its destination on the wire, so it needs an entry.
    for op in operations(hosts).into_iter().filter(|&op| op != Op::READ || hosts.have(Needs::NAKS)) {
        let takes_receive = op.is_send() || op.has_immediate();
        for room in [&[remote.whole()][..], &[]] {
            if takes_receive {
                b.try_expect(1, room).unwrap();
            }
            a.run(Work::list(op, &[]).at(&remote, 0));
            if takes_receive {
                assert_eq!(b.received(1).length, 0, "{op:?}");
            }
        }
    }
    remote.assert_untouched();
}

/// `count` uneven pieces of `total` bytes in all, last first, with gaps between them.
fn pieces(count: usize, total: usize) -> Vec<(usize, usize)> {
    let cut = |i: usize| total * i * i / (count * count);
    (0..count).rev().map(|i| (cut(i) + i * MARGIN, cut(i + 1) - cut(i))).collect()
}

fn scatter_and_gather(hosts: &Hosts<'_>) {
    let most = hosts.a.info().limits.max_sges.min(hosts.b.info().limits.max_sges);
    let (a, b) = hosts.pair_with(&with(|c: &mut QpConfig| (c.max_send_sges, c.max_recv_sges) = (most, most)));
    let (most, total) = (most as usize, 3 * hosts.mtu() + 1001);
    let room = total + most * MARGIN;
    let list = |buffer: &Buffer, count| -> Vec<Sge> {
        pieces(count, total).into_iter().map(|(offset, length)| buffer.sge(offset, length)).collect()
    };
    let gathered = |buffer: &Buffer, count| -> Vec<u8> {
        pieces(count, total).into_iter().flat_map(|(offset, length)| buffer.read(offset, length)).collect()
    };
    let written = |buffer: &Buffer| buffer.contents().into_iter().filter(|&byte| byte != 0).count();

    for (gather, scatter) in [(2, most), (most, 3), (most, most)] {
        let (from, to) = (hosts.a.buffer(room).filled(gather), hosts.b.buffer(room));
        let message = gathered(&from, gather);
        b.try_expect(1, &list(&to, scatter)).unwrap();
        a.run(Work::list(Op::SEND, &list(&from, gather)));
        assert_eq!(b.received(1).length as usize, total);
        assert!(gathered(&to, scatter) == message, "SEND from {gather} pieces to {scatter}");
        assert_eq!(written(&to), total);

        to.clear();
        a.run(Work::list(Op::WRITE, &list(&from, gather)).at(&to, 1));
        a.ping(&b);
        to.assert_holds_only(1, &message, "a gathered WRITE");

        if hosts.have(Needs::NAKS) {
            from.clear();
            a.run(Work::list(Op::READ, &list(&from, scatter)).at(&to, 1));
            assert!(gathered(&from, scatter) == message, "READ into {scatter} pieces");
            assert_eq!(written(&from), total);
        }
    }
}

fn unregistered(data: &[u8]) -> Sge {
    Sge { address: data.as_ptr() as u64, length: data.len() as u32, lkey: 0 }
}

fn inline_data_is_copied_while_posting(hosts: &Hosts<'_>) {
    let limit = hosts.a.info().limits.max_inline;
    assert!(limit >= 64, "the default configuration must fit");
    // The smallest MTU, so that a long inline message takes several packets.
    let sender = hosts.a.side(&with(|config: &mut QpConfig| (config.max_inline, config.mtu) = (limit, 256)));
    let (a, b) = hosts.join(sender, hosts.b.side(&QpConfig::default()));
    let granted = a.qp.config().max_inline as usize;
    assert!(granted >= limit as usize);
    let remote = hosts.b.buffer(granted + MARGIN);
    for (size, op) in
        [1, 2, 3, 63, 64, granted - 1, granted].into_iter().flat_map(|n| [(n, Op::SEND), (n, Op::WRITE)])
    {
        remote.clear();
        if op == Op::SEND {
            b.expect(1, remote.whole());
        }
        let mut data = pattern(size, size);
        a.post(Work::new(op, unregistered(&data)).with(SendFlags::INLINE).at(&remote, 0));
        data.fill(0xee);
        std::hint::black_box(&data);
        a.sent(0);
        if op == Op::SEND {
            assert_eq!(b.received(1).length as usize, size);
        }
        a.ping(&b);
        remote.assert_holds_only(0, &pattern(size, size), &format!("inline {op:?} of {size} bytes"));
    }
}

fn inline_sends_gather(hosts: &Hosts<'_>) {
    let (a, b) = hosts.pair_with(&with(|config: &mut QpConfig| config.max_send_sges = 3));
    let remote = hosts.b.buffer(64);
    b.expect(1, remote.whole());
    let parts = [&b"one, "[..], b"two, ", b"and three"].map(unregistered);
    a.run(Work::list(Op::SEND, &parts).with(SendFlags::INLINE));
    b.received(1);
    remote.assert_holds_only(0, b"one, two, and three", "gathered inline data");
}

fn a_region_may_have_another_address(hosts: &Hosts<'_>) {
    let (a, b) = hosts.pair();
    // Hardware translates whole pages, so the offset within one stays.
    let moved = |start: u64| 0x7000_0000 + start % 65_536;
    let from = Buffer::at(&hosts.a.pd, 9000, Access::all(), moved).filled(1);
    let to = Buffer::at(&hosts.b.pd, 9000, Access::all(), moved);
    a.run(Work::new(Op::WRITE, from.sge(100, 8000)).at(&to, 7));
    a.ping(&b);
    to.assert_holds_only(7, &from.read(100, 8000), "a WRITE between moved regions");
}

fn an_arena_is_registered_once_and_carved(hosts: &Hosts<'_>) {
    const PIECE: usize = 5000;
    let (a, _b) = hosts.pair();
    let arena = Arena::new(4 << 20).unwrap();
    // SAFETY: the arena outlives the region, and is read only after each READ has completed.
    let region = unsafe { hosts.a.pd.register(arena.as_ptr(), arena.size(), Access::LOCAL_WRITE) }.unwrap();
    let remote = hosts.b.buffer(PIECE).filled(1);
    for offset in [0, (2 << 20) - PIECE / 2, arena.size() - PIECE] {
        a.run(Work::new(Op::READ, region.sge(offset, PIECE as u32)).at(&remote, 0));
        // SAFETY: these bytes are inside the arena, and nothing is writing them.
        let piece = unsafe { std::slice::from_raw_parts(arena.as_ptr().add(offset), PIECE) };
        assert!(piece == remote.contents(), "the piece at {offset}");
    }
}

fn two_queue_pairs_of_one_device_connect(hosts: &Hosts<'_>) {
    let config = QpConfig::default();
    let (a, b) = hosts.join(hosts.a.side(&config), hosts.a.side(&config));
    for op in operations(hosts) {
        transfer(&a, &b, op, &[1, 10_000]);
    }
}

fn counters_count_packets_and_bytes(hosts: &Hosts<'_>) {
    let (a, b) = hosts.pair_with(&with(|config: &mut QpConfig| config.mtu = 1024));
    let (idle, _idle) = hosts.pair();
    transfer(&a, &b, Op::SEND, &[10_000]);
    let (sender, receiver) = (a.qp.counters().unwrap(), b.qp.counters().unwrap());
    // A stalled machine makes the sender repeat packets, so only the lower bounds are certain.
    assert!(sender.packets_sent >= 10 && sender.bytes_sent >= 10_000, "{sender:?}");
    assert!(receiver.packets_received >= 10 && receiver.bytes_received >= 10_000, "{receiver:?}");
    assert!(sender.packets_received >= 1 && receiver.bytes_sent == 0, "only ACKs come back");
    assert_eq!(idle.qp.counters().unwrap().packets_sent, 0);
    drop(a);
    assert!(hosts.a.device.counters().unwrap().bytes_sent >= 10_000, "the device keeps what is destroyed");
}
