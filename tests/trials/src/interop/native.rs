//! The peer that is an adverb device in this process.

use std::ops::Range;
use std::thread;
use std::time::{Duration, Instant};

use adverb::raw::{AddressHandle, ProtectionDomain};
use adverb::{Access, Completion, Endpoint, QpAttributes, QpConfig, QpType, SendRequest, Sge};
use anyhow::Result;
use test_support::Namespace;

use super::peer::{BUFFER_BYTES, DEPTH, Keys, Peer, READ_DEPTH};
use crate::verbs::{self, Buffer, Queues};

pub struct Native {
    queues: Option<Queues>,
    datagram_peer: Option<(AddressHandle, Endpoint)>,
    buffer: Buffer,
    pd: ProtectionDomain,
    namespace: Namespace,
    keys: Keys,
    lkey: u32,
}

impl Native {
    pub fn open(device: &str, namespace: Namespace) -> Result<Self> {
        let pd = namespace.run(|| verbs::open(device))?;
        let mut buffer = Buffer::new(BUFFER_BYTES)?;
        let private_rkey = buffer.register(&pd, 4096, Access::LOCAL_WRITE)?.rkey();
        let region = buffer.register(&pd, BUFFER_BYTES, Access::all())?;
        let (keys, lkey) =
            (Keys { address: region.address(), rkey: region.rkey(), private_rkey }, region.lkey());
        Ok(Self { queues: None, datagram_peer: None, buffer, pd, namespace, keys, lkey })
    }

    fn queues(&self) -> &Queues {
        self.queues.as_ref().expect("`create` comes first")
    }

    fn sge(&self, range: Range<usize>) -> Sge {
        Sge { address: self.keys.address + range.start as u64, length: range.len() as u32, lkey: self.lkey }
    }
}

impl Drop for Native {
    fn drop(&mut self) {
        eprintln!("{}", verbs::counters(&self.pd));
    }
}

impl Peer for Native {
    fn keys(&self) -> Keys {
        self.keys
    }

    fn create(&mut self, qp_type: QpType) -> Result<Endpoint> {
        (self.queues, self.datagram_peer) = (None, None);
        let mut config = QpConfig::default();
        config.qp_type = qp_type;
        (config.send_depth, config.recv_depth, config.read_depth) = (DEPTH, DEPTH, READ_DEPTH);
        // An emulated peer on a busy machine can be silent for seconds.
        (config.signal_all, config.timeout) = (true, 19);
        Ok(self.queues.insert(Queues::new(&self.pd, &config)?).qp.endpoint()?)
    }

    fn connect(&mut self, peer: &Endpoint, rnr_retry: u8) -> Result<()> {
        let qp = &self.queues().qp;
        if qp.config().qp_type == QpType::Ud {
            self.datagram_peer =
                Some((self.namespace.run(|| self.pd.create_address_handle(&peer.into()))?, *peer));
            return Ok(());
        }
        self.namespace.run(|| qp.connect(peer))?;
        let mut changes = QpAttributes::default();
        changes.rnr_retry = Some(rnr_retry);
        Ok(qp.modify(&changes)?)
    }

    fn put(&mut self, offset: usize, bytes: &[u8]) -> Result<()> {
        self.buffer.write(offset, bytes);
        Ok(())
    }

    fn get(&mut self, range: Range<usize>) -> Result<Vec<u8>> {
        Ok(self.buffer.read(range.start, range.len()))
    }

    fn receive(&mut self, id: u64, range: Range<usize>) -> Result<()> {
        Ok(self.queues().receive(id, &[self.sge(range)])?)
    }

    fn send(&mut self, request: &SendRequest, range: Range<usize>) -> Result<()> {
        let mut request = *request;
        if let Some((handle, peer)) = &self.datagram_peer {
            (request.address_handle, request.remote_qpn, request.remote_key) =
                (handle.as_ptr(), peer.qpn, peer.qkey);
        }
        let entries = usize::from(!range.is_empty());
        Ok(self.queues().send(request, &[self.sge(range)][..entries])?)
    }

    fn poll(&mut self, milliseconds: u64) -> Result<Option<Completion>> {
        let deadline = Instant::now() + Duration::from_millis(milliseconds);
        loop {
            let completion = self.queues().poll()?;
            if completion.is_some() || Instant::now() >= deadline {
                return Ok(completion);
            }
            // The emulated peer needs the processor more than we do.
            thread::sleep(Duration::from_micros(100));
        }
    }
}
