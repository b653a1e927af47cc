//! The back ends beneath the raw API.

pub mod soft;
pub mod soft_cm;
