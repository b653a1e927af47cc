//! The same trials between any two RDMA stacks.

mod batch;
mod faults;
mod foreign;
mod native;
mod peer;

use adverb::{Op, QpType};
use anyhow::{Context, Result};
use test_support::Namespace;

use batch::Batch;
use foreign::Foreign;
use native::Native;
use peer::{Pair, Peer};

const MIB: usize = 1 << 20;
const SENDS: [Op; 2] = [Op::SEND, Op::SEND_WITH_IMMEDIATE];
const WRITES: [Op; 2] = [Op::WRITE, Op::WRITE_WITH_IMMEDIATE];
const ATOMICS: [Op; 2] = [Op::FETCH_ADD, Op::COMPARE_SWAP];

/// Each peer is an adverb device's name, or `IP@SERVER` for tests/interop/peer.c on the device with that address.
#[derive(clap::Args)]
pub struct Peers {
    first: String,
    second: String,
    /// The path MTU.
    #[arg(long, default_value_t = 1024)]
    mtu: u32,
    /// The network namespaces that the two peers are reached in.
    #[arg(long, num_args = 2, required = true)]
    namespaces: Vec<String>,
}

#[derive(clap::Args)]
pub struct Operations {
    #[command(flatten)]
    peers: Peers,
    /// The network loses packets, so UC and UD messages may go missing.
    #[arg(long)]
    lossy: bool,
    /// The largest message.
    #[arg(long, default_value_t = MIB)]
    largest: usize,
}

impl Peers {
    /// Runs `trial` with each peer as the requester in turn.
    fn each_way(&self, mut trial: impl FnMut(&mut Pair<'_>) -> Result<String>) -> Result<()> {
        let [mut first, mut second] =
            [open(&self.first, &self.namespaces[0])?, open(&self.second, &self.namespaces[1])?];
        for (from, to) in [(&self.first, &self.second), (&self.second, &self.first)] {
            let mut pair = Pair { requester: &mut *first, responder: &mut *second, mtu: self.mtu };
            let title = format!("{from} to {to}, path MTU {}", self.mtu);
            let outcome = trial(&mut pair).context(title.clone())?;
            eprintln!("{title}: {outcome}");
            std::mem::swap(&mut first, &mut second);
        }
        Ok(())
    }
}

fn open(name: &str, namespace: &str) -> Result<Box<dyn Peer>> {
    let namespace = Namespace::named(namespace);
    Ok(match name.split_once('@') {
        Some((address, server)) => {
            Box::new(namespace.run(|| Foreign::open(server.parse()?, address.parse()?))?)
        }
        None => Box::new(Native::open(name, namespace)?),
    })
}

/// Every operation on every queue pair type at every size, with all bytes on both sides compared.
pub fn operations(args: &Operations) -> Result<()> {
    let mut random = fastrand::Rng::with_seed(1);
    args.peers.each_way(|pair| {
        let mut verified = 0;
        for (qp_type, requests) in plan(pair.mtu as usize, args.largest, args.lossy) {
            let batch = Batch::new(qp_type, &requests, args.lossy && qp_type != QpType::Rc);
            verified += batch
                .run(pair, &mut random)
                .with_context(|| format!("{qp_type:?}, in the batch that ends with {:?}", requests.last()))?;
        }
        Ok(format!("{verified} requests verified"))
    })
}

/// The batches of operations and sizes. Each is posted at once, on a fresh connection.
fn plan(mtu: usize, largest: usize, lossy: bool) -> Vec<(QpType, Vec<(Op, usize)>)> {
    let one_packet = [1, 2, 3, 4, mtu - 1, mtu];
    let small = [&one_packet[..], &[mtu + 1, mtu + 2, 2 * mtu, 3 * mtu + 3]].concat();
    let all = |ops: &[Op], sizes: &[usize]| -> Vec<_> {
        sizes.iter().flat_map(|&size| ops.iter().map(move |&op| (op, size))).collect()
    };
    let uc = [SENDS, WRITES].concat();
    let rc = [&uc[..], &[Op::READ]].concat();
    // An atomic follows each size's requests, so that they are resent together.
    let sizes = [&[0], &small[..]].concat();
    let mixed = sizes.iter().flat_map(|&size| [all(&rc, &[size]), all(&ATOMICS, &[8])].concat());
    // Soft-RoCE never answers an empty READ a second time, so no requester can make good its lost answer.
    let mixed = mixed.filter(|&request| !lossy || request != (Op::READ, 0)).collect();

    let mut plan = Vec::new();
    for requests in [mixed, all(&rc, &[largest])] {
        // Soft-RoCE fails its queue pair if the start of a READ's response overtakes an earlier ACK.
        let (apart, together) =
            requests.into_iter().partition(|&(op, size)| lossy && op == Op::READ && size > mtu);
        plan.extend([(QpType::Rc, together), (QpType::Rc, apart)]);
    }
    plan.push((QpType::Uc, all(&uc, &sizes)));
    plan.push((QpType::Ud, all(&SENDS, &[&[0], &one_packet[..]].concat())));
    // So long a message never survives a lossy network without retransmission.
    if !lossy {
        plan.extend(uc.iter().map(|&op| (QpType::Uc, vec![(op, largest)])));
    }
    plan.retain(|(_, requests)| !requests.is_empty());
    plan
}

/// Prints the statuses that each fault gives, first with one peer as the requester and then with the other.
pub fn statuses(peers: &Peers) -> Result<()> {
    peers.each_way(|pair| {
        let cases = faults::cases();
        for case in &cases {
            println!("{case}: {}", case.run(pair).with_context(|| case.to_string())?);
        }
        Ok(format!("{} faults", cases.len()))
    })
}
