//! The server of a study on one host: a second process of this program.

use std::net::{IpAddr, Ipv4Addr, TcpListener, TcpStream};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use adverb_harness::control::{Channel, PeerFailure, Role};
use adverb_harness::{host, interrupt};
use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, Signal, kill_process};

use super::network::Namespace;
use super::server;
use super::site::{Setup, Site};

/// Serve the study of the process that started this one, on standard input
#[derive(clap::Args)]
pub struct Args {
    local: IpAddr,
    peer: IpAddr,
    cpu: u32,
    id: u32,
    #[arg(long)]
    device: Vec<String>,
    #[arg(long)]
    programs: Option<PathBuf>,
    #[arg(long)]
    namespace: Option<PathBuf>,
}

pub fn run(args: Args) -> Result<()> {
    let Args { local, peer, cpu, id, device, programs, namespace } = args;
    interrupt::catch()?;
    let stream = TcpStream::from(std::io::stdin().as_fd().try_clone_to_owned()?);
    let served = Channel::new(stream, Role::Server)?.reporting(|channel| {
        host::pin(cpu)?;
        let namespace = namespace.as_deref().map(Namespace::open).transpose()?;
        let setup = Setup { devices: device, programs };
        let site = Site {
            setup,
            local,
            peer,
            server_cpu: cpu,
            id,
            isolated: namespace.is_some(),
            server_namespace: None,
        };
        server::serve(channel, &site, namespace.as_ref(), |_, _| {})
    });
    // The client shares our terminal, and has said why it ended.
    served.or_else(
        |error| if error.is::<PeerFailure>() || interrupt::check().is_err() { Ok(()) } else { Err(error) },
    )
}

/// The process, which ends when this is dropped or the client dies.
pub(super) struct Partner(Child);

impl Partner {
    /// Starts the other side of the client's `site`.
    pub fn start(site: &Site) -> Result<(Self, Channel)> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).context("cannot listen on loopback")?;
        let ours = TcpStream::connect(listener.local_addr()?).context("cannot connect on loopback")?;
        let (theirs, from) = listener.accept()?;
        ensure!(from == ours.local_addr()?, "another program connected to our port on loopback; try again");

        let mut command = Command::new(std::env::current_exe()?);
        command.arg("study-partner").args([site.peer, site.local].map(|ip| ip.to_string()));
        command.args([site.server_cpu, site.id].map(|number| number.to_string()));
        command.args(site.setup.devices.iter().map(|name| format!("--device={name}")));
        if let Some(folder) = &site.setup.programs {
            command.arg("--programs").arg(folder);
        }
        if let Some(namespace) = &site.server_namespace {
            command.arg("--namespace").arg(namespace);
        }
        // In a group of its own it learns of Ctrl-C from the client, and so only once.
        command.stdin(OwnedFd::from(theirs)).stdout(Stdio::null()).process_group(0);
        Ok((
            Self(command.spawn().context("cannot start the server's side")?),
            Channel::new(ours, Role::Client)?,
        ))
    }
}

impl Drop for Partner {
    fn drop(&mut self) {
        let _ = kill_process(Pid::from_child(&self.0), Signal::TERM);
        let _ = self.0.wait();
    }
}
