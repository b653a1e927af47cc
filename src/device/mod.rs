//! The back ends beneath the raw API.

pub mod closing;
pub mod hardware;
pub mod listing;
#[cfg(any(feature = "verbs", test))]
mod port;
mod rejection;
pub mod soft;
pub mod soft_cm;
#[cfg(feature = "verbs")]
pub mod verbs;
