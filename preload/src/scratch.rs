//! A private folder for each device, which this user's processes find without being told.

use std::fs::{self, DirBuilder};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::PathBuf;

use adverb::DeviceInfo;

/// Creates it if need be. It is named after the address and the network namespace, so later runs reuse it.
pub fn folder_for(info: &DeviceInfo) -> io::Result<PathBuf> {
    let namespace = fs::metadata("/proc/thread-self/ns/net").map_or(0, |file| file.ino());
    let folder =
        own_folder()?.join(format!("{namespace},{},{}", info.interface, info.name).replace('/', ","));
    fs::create_dir_all(&folder).map(|()| folder)
}

fn own_folder() -> io::Result<PathBuf> {
    let user = rustix::process::geteuid().as_raw();
    let places = ["/dev/shm".into(), "/tmp".into(), std::env::temp_dir()];
    let mut candidates =
        places.into_iter().flat_map(fs::canonicalize).map(|place| place.join(format!("adverb-{user}")));
    let is_usable = |folder: &PathBuf| {
        let _ = DirBuilder::new().mode(0o700).create(folder);
        // Another user may have made it first.
        fs::symlink_metadata(folder)
            .is_ok_and(|found| found.is_dir() && found.uid() == user && found.mode() & 0o077 == 0)
    };
    candidates
        .find(is_usable)
        .ok_or_else(|| io::Error::other("none of /dev/shm, /tmp and $TMPDIR is writable"))
}
