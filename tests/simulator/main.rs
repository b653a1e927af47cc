//! The transport on a virtual clock, over a seeded network. Every figure from here is simulated.

mod faults;
mod incast;
mod network;
mod node;
mod plot;
