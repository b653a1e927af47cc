//! `adverb analyze`, run as a user runs it, and the captures that devices write.

mod channel;
mod command;
mod damage;
mod diagnoses;
mod dissector;
mod files;
mod forms;
mod iwarp;
mod kernel;
mod limits;
mod live;
mod mirrors;
mod network;
mod tap;
