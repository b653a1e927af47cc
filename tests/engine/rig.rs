//! Two devices, and connected queue pairs between them.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use adverb::{
    Access, Buffer, Completion, CompletionQueue, CqConfig, Device, ProtectionDomain, QpConfig, QueuePair,
    Region, Status,
};

pub const PATIENCE: Duration = Duration::from_secs(60);
/// The links that need no root.
pub const LINKS: [&str; 2] = ["udp:127.0.0.1", "shm:engine-tests"];

/// A device with `local=shm`, on a loopback address whose ports no other process takes.
pub fn local_name() -> String {
    let [.., high, low] = std::process::id().to_be_bytes();
    format!("udp:127.14.{high}.{low},local=shm")
}

/// These tests measure the whole process, or fill both cores, so they take turns.
pub fn alone() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    TURN.lock().unwrap_or_else(PoisonError::into_inner)
}

pub struct Host {
    pub device: Device,
    pub pd: ProtectionDomain,
}

pub struct Side {
    pub qp: QueuePair,
    pub cq: CompletionQueue,
}

impl Host {
    pub fn open(name: &str) -> Self {
        let device = Device::open(name).unwrap();
        Self { pd: device.create_pd().unwrap(), device }
    }

    pub fn pair(name: &str) -> [Self; 2] {
        [name; 2].map(Self::open)
    }

    pub fn region(&self, bytes: Vec<u8>) -> Region {
        self.pd.register(&Buffer::from(bytes), Access::all()).unwrap()
    }

    pub fn cq(&self) -> CompletionQueue {
        self.device.create_cq(&CqConfig::default()).unwrap()
    }

    pub fn side(&self, config: &QpConfig) -> Side {
        let cq = self.cq();
        Side { qp: self.pd.create_qp(config, &cq).unwrap(), cq }
    }
}

pub fn join(a: &QueuePair, b: &QueuePair) {
    a.connect(&b.endpoint().unwrap()).unwrap();
    b.connect(&a.endpoint().unwrap()).unwrap();
}

pub fn connect(hosts: &[Host; 2]) -> [Side; 2] {
    let [a, b] = hosts.each_ref().map(|host| host.side(&QpConfig::default()));
    join(&a.qp, &b.qp);
    [a, b]
}

pub fn succeed(cq: &mut CompletionQueue) -> Completion {
    let completion = cq.wait(PATIENCE).unwrap();
    assert_eq!(completion.status, Status::SUCCESS);
    completion
}

pub fn noise(seed: u64, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}
