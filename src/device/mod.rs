//! The back ends beneath the raw API.

pub mod soft;
