//! The C ABI: [`crate::raw`] behind opaque handles and negative errnos, with no logic of its own.
//!
//! The comments on its public items become `include/adverb.h`, so they speak C. `make header` regenerates that file,
//! and `make abi` the list of symbols and layouts that must never change.
//!
//! Every entry runs inside [`call::guard`] or one of its kin, takes handles as `Option<&T>` so that NULL is an
//! error, and reads structs that begin with their size through [`growable`].

#![allow(unsafe_code, non_camel_case_types)]

mod call;
mod growable;
mod pointers;
#[cfg(feature = "verbs")]
mod shortcuts;

// The header follows this order, and the blank lines keep rustfmt from sorting it.
mod constants;

mod library;

mod device;

mod listing;

mod memory;

mod window;

mod completion_queue;

mod queue_pair;

mod connection;

mod attributes;

mod address_handle;

mod shared_receive_queue;

mod post;

mod counters;

mod xsk_envelope;

mod xsk;
