//! Two devices in one process, with connected queue pairs between them.

use adverb::{
    Access, Buffer, Completion, CompletionQueue, CqConfig, Device, ProtectionDomain, QpConfig, QueuePair,
    Region, Status,
};

pub type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

pub const REGION: usize = 64 * 1024;

pub struct Side {
    pub device: Device,
    pub pd: ProtectionDomain,
    pub cq: CompletionQueue,
    pub qps: Vec<QueuePair>,
    pub region: Region,
}

impl Side {
    fn open(name: &str, queue_pairs: usize) -> Result<Self> {
        let device = Device::open(name)?;
        let (pd, cq) = (device.create_pd()?, device.create_cq(&CqConfig::default())?);
        let qps = (0..queue_pairs)
            .map(|_| pd.create_qp(&QpConfig::default(), &cq))
            .collect::<adverb::Result<_>>()?;
        let region = pd.register(&Buffer::new(REGION)?, Access::all())?;
        Ok(Self { device, pd, cq, qps, region })
    }

    pub fn pair(names: [&str; 2], queue_pairs: usize) -> Result<[Self; 2]> {
        let [a, b] = [Self::open(names[0], queue_pairs)?, Self::open(names[1], queue_pairs)?];
        for (near, far) in a.qps.iter().zip(&b.qps) {
            near.connect(&far.endpoint()?)?;
            far.connect(&near.endpoint()?)?;
        }
        Ok([a, b])
    }
}

/// Polls once. A request that has failed is an error.
#[inline]
pub fn poll<'a>(cq: &mut CompletionQueue, out: &'a mut [Completion]) -> Result<&'a [Completion]> {
    let count = cq.poll(out)?;
    match out[..count].iter().find(|completion| completion.status != Status::SUCCESS) {
        Some(failure) => Err(failure.status.to_string().into()),
        None => Ok(&out[..count]),
    }
}
