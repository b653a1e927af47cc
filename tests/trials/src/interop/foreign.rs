//! The peer that is tests/interop/peer.c, at the far end of a TCP connection.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{IpAddr, Ipv6Addr, SocketAddr, TcpStream};
use std::ops::Range;
use std::time::Duration;

use adverb::{Completion, CompletionFlags, CompletionKind, Endpoint, Gid, QpType, SendRequest, Status};
use anyhow::{Context, Result, bail, ensure};

use super::peer::{Keys, Peer, QKEY, READ_DEPTH};

pub struct Foreign {
    stream: BufReader<TcpStream>,
    /// Commands without an answer wait here, so that they reach the peer as one burst.
    unsent: Vec<u8>,
    keys: Keys,
}

impl Foreign {
    pub fn open(server: SocketAddr, address: IpAddr) -> Result<Self> {
        let stream = TcpStream::connect(server).with_context(|| format!("cannot reach {server}"))?;
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(Duration::from_secs(180)))?;
        let keys = Keys { address: 0, rkey: 0, private_rkey: 0 };
        let mut peer = Self { stream: BufReader::new(stream), unsent: Vec::new(), keys };
        writeln!(peer.unsent, "open {}", Ipv6Addr::from(Gid::from(address).0))?;
        let [address, rkey, private_rkey] = peer.answer()?[..] else { bail!("the peer gave no keys") };
        peer.keys = Keys { address, rkey: rkey as u32, private_rkey: private_rkey as u32 };
        Ok(peer)
    }

    fn command(&mut self, name: &str, numbers: &[u64]) -> &mut Self {
        let numbers: Vec<_> = numbers.iter().map(u64::to_string).collect();
        self.unsent.extend(format!("{name} {}\n", numbers.join(" ")).bytes());
        self
    }

    fn flush(&mut self) -> Result<()> {
        Ok(self.stream.get_mut().write_all(&std::mem::take(&mut self.unsent))?)
    }

    fn answer(&mut self) -> Result<Vec<u64>> {
        self.flush()?;
        let mut line = String::new();
        ensure!(self.stream.read_line(&mut line)? > 0, "the libibverbs peer has exited");
        line.split_whitespace().map(|word| word.parse().with_context(|| line.clone())).collect()
    }
}

impl Peer for Foreign {
    fn keys(&self) -> Keys {
        self.keys
    }

    fn create(&mut self, qp_type: QpType) -> Result<Endpoint> {
        let [qpn, psn, high, low] = self.command("create", &[qp_type as u64]).answer()?[..] else {
            bail!("the peer gave no endpoint")
        };
        let gid = Gid((u128::from(high) << 64 | u128::from(low)).to_be_bytes());
        let (qpn, psn) = (qpn as u32, psn as u32);
        Ok(Endpoint { gid, qpn, psn, qkey: QKEY, read_depth: READ_DEPTH, ..Endpoint::default() })
    }

    fn connect(&mut self, peer: &Endpoint, rnr_retry: u8) -> Result<()> {
        let gid = u128::from_be_bytes(peer.gid.0);
        let (high, low) = ((gid >> 64) as u64, gid as u64);
        let numbers = [peer.qpn.into(), peer.psn.into(), high, low, peer.mtu.into(), rnr_retry.into()];
        self.command("connect", &numbers).answer().map(drop)
    }

    fn put(&mut self, offset: usize, bytes: &[u8]) -> Result<()> {
        self.command("put", &[offset as u64, bytes.len() as u64]).unsent.extend(bytes);
        Ok(())
    }

    fn get(&mut self, range: Range<usize>) -> Result<Vec<u8>> {
        self.command("get", &[range.start as u64, range.len() as u64]).flush()?;
        let mut bytes = vec![0; range.len()];
        self.stream.read_exact(&mut bytes).context("the libibverbs peer has exited")?;
        self.answer()?;
        Ok(bytes)
    }

    fn receive(&mut self, id: u64, range: Range<usize>) -> Result<()> {
        self.command("recv", &[id, range.start as u64, range.len() as u64]);
        Ok(())
    }

    fn send(&mut self, request: &SendRequest, range: Range<usize>) -> Result<()> {
        let SendRequest { id, op, immediate, remote_address, remote_key, operand, compare, .. } = *request;
        let local = [id, range.start as u64, range.len() as u64, op.0.into(), immediate.into()];
        self.command("send", &[&local[..], &[remote_address, remote_key.into(), operand, compare]].concat());
        Ok(())
    }

    fn poll(&mut self, milliseconds: u64) -> Result<Option<Completion>> {
        let answer = self.command("poll", &[milliseconds]).answer()?;
        let [id, status, kind, length, flags, immediate, source_qpn] = answer[..] else { return Ok(None) };
        Ok(Some(Completion {
            id,
            status: Status(status as u32),
            kind: CompletionKind(kind as u32),
            length: length as u32,
            flags: CompletionFlags::from_bits_truncate(flags as u32),
            immediate: immediate as u32,
            source_qpn: source_qpn as u32,
            ..Completion::default()
        }))
    }
}
