//! Two network namespaces on a veth pair. They have no names, so they vanish with the process, however it ends.

use std::fs::File;
use std::io;
use std::net::{IpAddr, Ipv4Addr};
use std::os::fd::{AsFd, AsRawFd};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use rustix::thread::{LinkNameSpaceType, UnshareFlags, move_into_link_name_space, unshare_unsafe};

pub const SERVER_ADDRESS: IpAddr = IpAddr::V4(Ipv4Addr::new(192, 0, 2, 1));
pub const CLIENT_ADDRESS: IpAddr = IpAddr::V4(Ipv4Addr::new(192, 0, 2, 2));

pub struct Namespace(File);

impl Namespace {
    pub fn open(path: &Path) -> Result<Self> {
        File::open(path).map(Self).with_context(|| format!("cannot open the namespace {}", path.display()))
    }

    fn current() -> Result<Self> {
        Self::open(Path::new("/proc/thread-self/ns/net"))
    }

    fn create() -> Result<Self> {
        Self::current()?.run(|| {
            // SAFETY: only the network namespace is unshared, not the descriptor table.
            unsafe { unshare_unsafe(UnshareFlags::NEWNET) }.context("network namespaces need root")?;
            ip("link set lo up")?;
            Self::current()
        })
    }

    /// Where other processes find it.
    pub fn path(&self) -> PathBuf {
        format!("/proc/{}/fd/{}", std::process::id(), self.0.as_raw_fd()).into()
    }

    fn enter(&self) -> Result<()> {
        move_into_link_name_space(self.0.as_fd(), Some(LinkNameSpaceType::Network))
            .context("network namespaces need root")
    }

    /// Runs `work` inside. The sockets, threads and processes that it creates stay there.
    pub fn run<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let before = Self::current()?;
        self.enter()?;
        let outcome = work();
        before.enter().and(outcome)
    }
}

/// The pair, seen from the client's end.
pub struct Veth {
    pub server_end: Namespace,
    mtu: u32,
}

impl Veth {
    /// Moves this thread to the client's end. After a failure it is where it was.
    pub fn create(mtu: u32) -> Result<Self> {
        let [client_end, server_end] = [Namespace::create()?, Namespace::create()?];
        let far = server_end.path();
        client_end.run(|| {
            ip(&format!("link add v0 mtu {mtu} type veth peer name v0 mtu {mtu} netns {}", far.display()))
        })?;
        for (end, address) in [(&client_end, CLIENT_ADDRESS), (&server_end, SERVER_ADDRESS)] {
            end.run(|| ip(&format!("address add {address}/24 dev v0")).and_then(|()| ip("link set v0 up")))?;
        }
        client_end.enter()?;
        Ok(Self { server_end, mtu })
    }

    pub fn set_mtu(&mut self, mtu: u32) -> Result<()> {
        if std::mem::replace(&mut self.mtu, mtu) == mtu {
            return Ok(());
        }
        let change = || ip(&format!("link set v0 mtu {mtu}"));
        change().and_then(|()| self.server_end.run(change))
    }
}

fn ip(arguments: &str) -> Result<()> {
    let output = Command::new("ip").args(arguments.split(' ')).output();
    let output = output.context("cannot run `ip`, which is in the package iproute2")?;
    ensure!(
        output.status.success(),
        "`ip {arguments}` failed: {}",
        String::from_utf8_lossy(&output.stderr).trim()
    );
    Ok(())
}

/// Gives this process a /sys of its own that shows its network namespace. It may be called between fork and exec.
pub fn remount_sysfs() -> io::Result<()> {
    let (none, sysfs) = (std::ptr::null(), c"sysfs".as_ptr());
    // SAFETY: every string ends in a zero, and these mounts take no data.
    let failed = unsafe {
        libc::unshare(libc::CLONE_NEWNS) != 0
            || libc::mount(none, c"/".as_ptr(), none, libc::MS_REC | libc::MS_SLAVE, none.cast()) != 0
            || libc::mount(sysfs, c"/sys".as_ptr(), sysfs, libc::MS_RDONLY, none.cast()) != 0
    };
    if failed { Err(io::Error::last_os_error()) } else { Ok(()) }
}
