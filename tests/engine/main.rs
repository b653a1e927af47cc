//! What the software devices promise beyond conformance: no allocation, threads, extremes and scale.

mod allocations;
mod child;
mod extremes;
mod faults;
mod heap;
mod local;
mod paths;
mod peers;
mod rig;
mod scale;
mod shm;
mod threads;
