//! Requests that must fail, and the completion statuses that they leave on both sides.

use std::fmt;

use adverb::wire::GRH_LEN;
use adverb::{Op, QpType, SendRequest, Status};
use anyhow::{Result, ensure};

use super::peer::{BUFFER_BYTES, Pair};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    BadKey,
    OutOfRange,
    NoRight,
    ShortReceive,
    MissingReceive,
}

pub struct Case {
    qp_type: QpType,
    fault: Fault,
    op: Op,
    packets: usize,
}

pub fn cases() -> Vec<Case> {
    use Fault::*;
    use QpType::*;
    let one_sided = [Op::WRITE, Op::WRITE_WITH_IMMEDIATE, Op::READ, Op::FETCH_ADD, Op::COMPARE_SWAP];
    let table: [(_, _, &[Op], &[usize]); 10] = [
        (Rc, BadKey, &one_sided, &[1]),
        (Rc, OutOfRange, &one_sided, &[1]),
        (Rc, OutOfRange, &one_sided[..3], &[3]),
        (Rc, NoRight, &[Op::WRITE, Op::READ, Op::FETCH_ADD], &[1]),
        (Rc, ShortReceive, &[Op::SEND], &[1, 3]),
        (Rc, MissingReceive, &[Op::SEND, Op::WRITE_WITH_IMMEDIATE], &[1, 3]),
        (Uc, BadKey, &one_sided[..2], &[1]),
        (Uc, OutOfRange, &[Op::WRITE], &[1]),
        (Uc, ShortReceive, &[Op::SEND], &[1]),
        (Ud, ShortReceive, &[Op::SEND], &[1]),
    ];
    let mut cases = Vec::new();
    for (qp_type, fault, ops, lengths) in table {
        for &op in ops {
            cases.extend(lengths.iter().map(|&packets| Case { qp_type, fault, op, packets }));
        }
    }
    cases.extend([Uc, Ud].map(|qp_type| Case { qp_type, fault: MissingReceive, op: Op::SEND, packets: 1 }));
    cases
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} {:?} {:?} x{}", self.qp_type, self.fault, self.op, self.packets)
    }
}

impl Case {
    /// Posts the faulty request and then a sound, empty SEND, which shows whether the connection lives.
    pub fn run(&self, pair: &mut Pair<'_>) -> Result<String> {
        pair.connect(self.qp_type, 1)?;
        let size = if self.op.is_atomic() { 8 } else { self.packets * pair.mtu as usize - 8 };
        let header = if self.qp_type == QpType::Ud { GRH_LEN } else { 0 };
        let room = header + size - usize::from(self.fault == Fault::ShortReceive);
        let keys = pair.responder.keys();
        let (offset, rkey) = match self.fault {
            Fault::BadKey => (0, keys.rkey ^ 0x55),
            Fault::NoRight => (0, keys.private_rkey),
            Fault::OutOfRange if self.op.is_atomic() => (BUFFER_BYTES, keys.rkey),
            Fault::OutOfRange => (BUFFER_BYTES - size + 1, keys.rkey),
            Fault::ShortReceive | Fault::MissingReceive => (0, keys.rkey),
        };
        // A refused request may fill its receive, or find none only at its last packet, and touch nothing else.
        let guarded = match self.fault {
            Fault::ShortReceive => room..room + size,
            Fault::MissingReceive => size..2 * size,
            _ => offset..BUFFER_BYTES.min(offset + size),
        };
        pair.requester.put(0, &vec![0xaa; size])?;
        pair.responder.put(guarded.start, &vec![0x55; guarded.len()])?;
        if self.fault != Fault::MissingReceive {
            pair.responder.receive(0, 0..room)?;
            pair.responder.receive(1, 0..header)?;
        }
        pair.responder.settle()?;

        let mut request = SendRequest::new(0, self.op, &[]);
        (request.remote_address, request.remote_key) = (keys.address + offset as u64, rkey);
        (request.operand, request.compare) = (1, 0x5555_5555_5555_5555);
        pair.requester.send(&request, 0..size)?;
        let first = pair.requester.wait()?.status;
        pair.requester.send(&SendRequest::new(1, Op::SEND, &[]), 0..0)?;
        let second = pair.requester.wait()?.status;
        let receive = match self.fault {
            Fault::MissingReceive => pair.responder.poll(20)?,
            _ => Some(pair.responder.wait()?),
        };
        let receive = match receive {
            None => "none".to_owned(),
            Some(done) if done.status == Status::SUCCESS => {
                format!("{} bytes", done.length as usize - header)
            }
            Some(done) => format!("{:?}, next {:?}", done.status, pair.responder.wait()?.status),
        };
        ensure!(
            pair.responder.get(guarded)?.iter().all(|&byte| byte == 0x55),
            "the refused request changed memory"
        );
        Ok(format!("request {first:?}, next {second:?}, receive {receive}"))
    }
}
