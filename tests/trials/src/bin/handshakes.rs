//! `handshakes DEVICE PEER_IP`: adverb's own API, calling and then serving `tests/dropin/rdmacm.c`.

use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use adverb::ConnectionEvent::{Disconnected, Established, Failed};
use adverb::{
    Access, Buffer, CompletionQueue, ConnectConfig, Connection, ConnectionRequest, CqConfig, Device,
    ListenConfig, Listener, ProtectionDomain, QpConfig, QpType, QueuePair, Receive, Region, Request, Source,
    Status,
};
use anyhow::{Context, Result, ensure};

const PORT: u16 = 7600;
const PATIENCE: Duration = Duration::from_secs(120);
const NO_LISTENER: Option<u16> = Some(8);
/// librdmacm's peers send only with this one.
const QKEY: u32 = 0x0123_4567;

/// A queue pair with one receive posted.
struct End {
    qp: QueuePair,
    sent: CompletionQueue,
    received: CompletionQueue,
    inbox: Region,
}

impl End {
    fn new(pd: &ProtectionDomain, qp_type: QpType) -> Result<Self> {
        let mut config = QpConfig::default();
        (config.qp_type, config.qkey, config.signal_all) = (qp_type, QKEY, true);
        let cq = || pd.device().create_cq(&CqConfig::default());
        let (sent, received) = (cq()?, cq()?);
        let mut qp =
            pd.create_qp(&config, adverb::QpQueues { send_cq: &sent, recv_cq: &received, srq: None })?;
        let inbox = pd.register(&Buffer::new(4096)?, Access::LOCAL_WRITE)?;
        qp.post_recv(&[Receive::new(&inbox)])?;
        Ok(Self { qp, sent, received, inbox })
    }

    /// Asks, and waits for the outcome.
    fn ask(&self, peer: SocketAddr, text: &str) -> Result<Connection> {
        let mut config = ConnectConfig::default();
        config.timeout = PATIENCE;
        let connection = self.qp.start_connect(peer, text.as_bytes(), &config)?;
        ensure!(matches!(connection.wait_event(None)?, Some(Established | Failed)));
        Ok(connection)
    }

    fn send(&mut self, request: Request<'_>) -> Result<()> {
        self.qp.post_send(&[request])?;
        let status = self.sent.wait(PATIENCE)?.status;
        ensure!(status == Status::SUCCESS, "{status}");
        Ok(())
    }

    fn receive(&mut self, offset: usize, text: &[u8]) -> Result<()> {
        let completion = self.received.wait(PATIENCE)?;
        ensure!(completion.status == Status::SUCCESS, "{}", completion.status);
        ensure!(self.inbox.to_vec(offset..completion.length as usize) == text);
        Ok(())
    }
}

fn part(connection: &Connection, begins: bool) -> Result<()> {
    if begins {
        connection.disconnect()?;
    }
    ensure!(connection.wait_event(Some(PATIENCE))? == Some(Disconnected));
    Ok(())
}

fn call(pd: &ProtectionDomain, peer: SocketAddr) -> Result<()> {
    let (end, started) = (End::new(pd, QpType::Rc)?, Instant::now());
    let mut refused = end.ask(peer, "let me in")?;
    while refused.reject_reason() == NO_LISTENER && started.elapsed() < PATIENCE {
        std::thread::sleep(Duration::from_millis(100));
        refused = end.ask(peer, "let me in")?;
    }
    ensure!(refused.reject_reason() == Some(28), "{:?}", refused.error());
    ensure!(refused.private_data().starts_with(b"no room\0"));
    ensure!(end.ask((peer.ip(), PORT + 1).into(), "")?.reject_reason() == NO_LISTENER);

    for round in 0..2 {
        let mut end = End::new(pd, QpType::Rc)?;
        let connection = end.ask(peer, "hello")?;
        ensure!(connection.private_data().starts_with(b"welcome\0"), "{:?}", connection.error());
        end.send(Request::send(Source::inline(b"ping\0")))?;
        end.receive(0, b"pong\0")?;
        part(&connection, round == 0)?;
    }

    let mut end = End::new(pd, QpType::Ud)?;
    let lookup = end.ask(peer, "hello")?;
    ensure!(lookup.private_data().starts_with(b"welcome\0"), "{:?}", lookup.error());
    let found = lookup.peer_offer().context("no queue pair was named")?.endpoint;
    end.send(Request::send(Source::inline(b"found\0")).to(
        &pd.create_address_handle(&found)?,
        found.qpn,
        found.qkey,
    ))
}

fn request(listener: &Listener, text: &[u8]) -> Result<ConnectionRequest> {
    let request = listener.wait_request(Some(PATIENCE))?.context("no request came")?;
    ensure!(request.private_data().starts_with(text));
    Ok(request)
}

fn serve(pd: &ProtectionDomain, connections: &Listener, lookups: &Listener) -> Result<()> {
    request(connections, b"let me in\0")?.reject(b"no room")?;
    for round in 0..2 {
        let mut end = End::new(pd, QpType::Rc)?;
        let connection = request(connections, b"hello\0")?.accept(&end.qp, b"welcome")?;
        end.receive(0, b"ping\0")?;
        end.send(Request::send(Source::inline(b"pong\0")))?;
        part(&connection, round == 1)?;
    }
    let mut end = End::new(pd, QpType::Ud)?;
    request(lookups, b"hello\0")?.accept(&end.qp, b"welcome")?;
    end.receive(40, b"found\0")
}

fn main() -> Result<()> {
    let [_, name, peer] = &std::env::args().collect::<Vec<_>>()[..] else {
        anyhow::bail!("usage: handshakes DEVICE PEER_IP");
    };
    let (device, mut datagrams) = (Device::open(name)?, ListenConfig::default());
    datagrams.qp_type = QpType::Ud;
    let (connections, lookups) =
        (device.listen(PORT, &ListenConfig::default())?, device.listen(PORT, &datagrams)?);
    let pd = device.create_pd()?;
    call(&pd, (peer.parse::<IpAddr>()?, PORT).into()).context("calling")?;
    serve(&pd, &connections, &lookups).context("serving")
}
