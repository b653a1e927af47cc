//! Bad input: each named fault on its own, and then the fuzz targets' checks on seeded bytes.

mod channel;
mod checks;
mod faults;
mod flood;
mod seeded;
