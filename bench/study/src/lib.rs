//! adverb measured beside other contenders.
//!
//! [`compare`] and [`targets`] each choose trials, the [`runner`] runs them, and [`report`] draws the results.

pub mod compare;
pub mod report;
pub mod runner;
pub mod targets;
