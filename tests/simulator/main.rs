//! The whole engine on a virtual clock, over a seeded network. Every figure from here is simulated.

mod faults;
mod incast;
mod link;
mod network;
mod node;
mod paths;
mod peers;
mod plot;
mod scripted;
mod sharing;
mod snapshot;
