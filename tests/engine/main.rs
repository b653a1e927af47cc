//! What the software devices promise beyond conformance: no allocation, threads, extremes and scale.

mod allocations;
mod extremes;
mod faults;
mod heap;
mod rig;
mod scale;
mod shm;
mod threads;
