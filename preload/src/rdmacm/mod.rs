//! librdmacm's entry points, on the software device's connection manager.
//!
//! This is the control plane, so one lock guards it all: see [`table`]. Nothing sleeps while holding it.

mod abi;
mod addrinfo;
mod binding;
mod channel;
mod connecting;
mod endpoint;
mod events;
mod id;
mod lifecycle;
mod multicast;
mod queues;
mod sockaddr;
mod table;
mod translate;
