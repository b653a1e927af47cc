//! Two network namespaces on a veth pair. They have no names, so they vanish with the process, however it ends.

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::net::{IpAddr, Ipv4Addr};
use std::os::fd::{AsFd, AsRawFd};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rustix::thread::{LinkNameSpaceType, UnshareFlags, move_into_link_name_space, unshare_unsafe};

use super::site::Setup;
use super::trial::Network;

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
    network: Network,
    relay: Option<Relay>,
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
        client_end.run(await_carrier).and_then(|()| server_end.run(await_carrier))?;
        client_end.enter()?;
        Ok(Self { server_end, mtu, network: Network::Veth, relay: None })
    }

    /// Makes the pair what the next trial needs.
    pub fn set(&mut self, mtu: u32, network: Network, setup: &Setup) -> Result<()> {
        if self.mtu != mtu {
            self.at_both_ends(|_| ip(&format!("link set v0 mtu {mtu}")))?;
            self.mtu = mtu;
        }
        let before = std::mem::replace(&mut self.network, network);
        if before == network {
            return Ok(());
        }
        self.relay = None;
        if let Network::Lossy(_) = before {
            self.at_both_ends(|_| run("nft", "nftables", "delete table ip loss"))?;
        }
        // With gso_max_segs 1 the kernel cuts each batch into packets, as it does for a NIC without offloads.
        let segments = if network == Network::Veth { u16::MAX } else { 1 };
        self.at_both_ends(|_| ip(&format!("link set v0 gso_max_segs {segments}")))?;
        match network {
            Network::Veth | Network::Segmented => Ok(()),
            Network::Lossy(percent) => self.at_both_ends(|_| {
                let chain = "add chain ip loss input { type filter hook input priority 0 ; }";
                let rule =
                    format!("add rule ip loss input iifname v0 numgen random mod 100 < {percent} drop");
                run("nft", "nftables", &format!("add table ip loss ; {chain} ; {rule}"))
            }),
            Network::Long => self.start_relay("rate=400 delay=40000", setup),
            Network::Reordering => self.start_relay("rate=400 delay=500 reorder=1", setup),
        }
    }

    /// Runs `work` at each end, with the address of the other.
    fn at_both_ends(&self, work: impl Fn(IpAddr) -> Result<()>) -> Result<()> {
        work(SERVER_ADDRESS).and_then(|()| self.server_end.run(|| work(CLIENT_ADDRESS)))
    }

    /// Routes the two sides' traffic through bench/programs/relay.c. The routes vanish with it.
    fn start_relay(&mut self, options: &str, setup: &Setup) -> Result<()> {
        let near = Namespace::current()?;
        let mut command = Command::new(setup.program("relay")?);
        command.args([near.path(), self.server_end.path()]).args(options.split(' ')).stdout(Stdio::piped());
        let relay = self.relay.insert(Relay(command.spawn().context("cannot start the relay")?));
        let first_line = relay.0.stdout.take().and_then(|output| BufReader::new(output).lines().next());
        ensure!(first_line.is_some(), "the relay did not start");
        self.at_both_ends(|peer| {
            ip("link set t0 up txqueuelen 10000").and_then(|()| ip(&format!("route add {peer} dev t0")))
        })
    }
}

struct Relay(Child);

impl Drop for Relay {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// The kernel takes up to a second to report it, and until then UCX finds no interface.
fn await_carrier() -> Result<()> {
    let start = Instant::now();
    while !output_of("ip", "iproute2", "link show v0")?.contains("state UP") {
        ensure!(start.elapsed() < Duration::from_secs(10), "the veth pair has no carrier");
        std::thread::sleep(Duration::from_millis(20));
    }
    Ok(())
}

fn ip(arguments: &str) -> Result<()> {
    run("ip", "iproute2", arguments)
}

fn run(program: &str, package: &str, arguments: &str) -> Result<()> {
    output_of(program, package, arguments).map(drop)
}

fn output_of(program: &str, package: &str, arguments: &str) -> Result<String> {
    let output = Command::new(program).args(arguments.split(' ')).output();
    let output =
        output.with_context(|| format!("cannot run `{program}`, which is in the package {package}"))?;
    ensure!(
        output.status.success(),
        "`{program} {arguments}` failed: {}",
        String::from_utf8_lossy(&output.stderr).trim()
    );
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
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
