//! Connecting a round's queue pairs by address and port, all at once.

use std::net::SocketAddr;

use adverb::raw::{Connection, ProtectionDomain};
use adverb::{ConnectConfig, ConnectionEvent, ListenConfig};
use anyhow::{Context, Result, ensure};

use super::line::{Line, PATIENCE};
use crate::traffic::{Card, Traffic};

pub fn accept(
    pd: &ProtectionDomain,
    line: &mut Line,
    ends: &mut [Traffic],
    cards: &[Card],
) -> Result<Vec<Connection>> {
    let listener = pd.device().listen(0, &ListenConfig::default())?;
    line.swap(&Some(listener.local_addr()))?;
    let mut connections = Vec::new();
    for _ in cards {
        let request =
            listener.wait_request(Some(PATIENCE))?.context("a hang, waiting for a connection request")?;
        let index = usize::from(request.private_data()[0]);
        connections.push(request.start_accept(ends[index].meet(&cards[index])?, &[])?);
    }
    expect(&connections, ConnectionEvent::Established)?;
    ensure!(listener.next_request()?.is_none(), "a connection request came twice");
    Ok(connections)
}

pub fn connect(line: &mut Line, ends: &mut [Traffic], cards: &[Card]) -> Result<Vec<Connection>> {
    let listener = line.swap(&None::<SocketAddr>)?.context("neither side listens")?;
    let mut config = ConnectConfig::default();
    config.timeout = PATIENCE;
    let mut connections = Vec::new();
    for ((index, end), card) in (0..).zip(ends).zip(cards) {
        connections.push(end.meet(card)?.start_connect(listener, &[index], &config)?);
    }
    expect(&connections, ConnectionEvent::Established)?;
    Ok(connections)
}

/// One side begins it, and both see it.
pub fn disconnect(connections: &[Connection], begins: bool) -> Result<()> {
    if begins {
        connections.iter().try_for_each(Connection::disconnect)?;
    }
    expect(connections, ConnectionEvent::Disconnected)
}

fn expect(connections: &[Connection], due: ConnectionEvent) -> Result<()> {
    for connection in connections {
        let event = connection.wait_event(Some(PATIENCE))?;
        ensure!(event == Some(due), "{event:?} came in place of {due:?}: {:?}", connection.error());
    }
    Ok(())
}
