//! The `verbs` device: InfiniBand, RoCE and iWARP through libibverbs and librdmacm.

#![allow(unsafe_code)]

mod address;
mod cm;
mod completion_queue;
mod context;
mod device;
mod handle;
mod identifier;
mod inventory;
mod mlx5;
mod post;
mod protection_domain;
mod queue_pair;
mod shared_receive_queue;
mod transition;

pub use address::AddressHandle;
pub use cm::{Connection, Listener, Request};
pub use completion_queue::CompletionQueue;
pub use device::Device;
pub use inventory::Inventory;
#[cfg(feature = "capi")]
pub use post::Declined;
pub use protection_domain::{MemoryRegion, ProtectionDomain};
pub use queue_pair::QueuePair;
pub use shared_receive_queue::SharedReceiveQueue;
