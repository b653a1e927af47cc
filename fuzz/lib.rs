//! The checks that `tests/hostile` runs on seeded bytes, for the fuzz targets. See `docs/security.md`.

#[path = "../tests/hostile/checks/mod.rs"]
pub mod checks;
