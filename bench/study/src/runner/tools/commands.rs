//! Each tool's command line.

use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use adverb::LinkLayer;
use adverb_harness::control::Role;
use adverb_harness::driver::{Sizes, Test};
use adverb_harness::host;
use anyhow::{Context, Result};

use super::process::Ready;
use crate::runner::site::Site;
use crate::runner::trial::{Contender, Length, Link, MpiStep, MpiTransport, Tool, Trial};

/// The shortest interval that `ping` allows every user.
const PING_INTERVAL: f64 = 0.002;

/// iperf3 stops once it has written its bytes, so on each connection they must be more than the socket buffers hold.
const IPERF3_LEAST: u64 = 8 << 20;

/// One side's half of a tool's run.
pub struct Invocation<'a> {
    pub trial: &'a Trial,
    pub length: Length,
    pub site: &'a Site,
    pub role: Role,
    /// Where the server listens.
    pub port: u16,
}

/// Whether it runs for a number of messages, and not for a time.
pub fn needs_count(contender: Contender, seconds: f64) -> bool {
    match contender {
        Contender::Tool(Tool::Iperf3) => seconds.fract() != 0.0,
        Contender::Tool(Tool::Ping | Tool::Floor(_) | Tool::Stream(_) | Tool::Mpi(..)) => false,
        other => matches!(other, Contender::Tool(_)),
    }
}

/// Splits `arguments` at spaces, so they may hold only numbers, addresses and our own words.
fn command(program: impl Into<PathBuf>, arguments: &str) -> Command {
    let mut command = Command::new(program.into());
    command.args(arguments.split_whitespace());
    command
}

impl Invocation<'_> {
    pub fn command(&self, tool: Tool) -> Result<Command> {
        let Self { trial: &Trial { size, .. }, length: Length { seconds, count }, port, .. } = *self;
        let peer = self.site.peer;
        Ok(match tool {
            Tool::Ping => {
                let count = (seconds / PING_INTERVAL).ceil();
                command("ping", &format!("-n -c {count} -i {PING_INTERVAL} -W 1 -s {size} {peer}"))
            }
            Tool::Iperf3 => self.iperf3(),
            Tool::UcxTcp => {
                let mut ucx = self.ucx("tcp");
                ucx.env("UCX_NET_DEVICES", self.site.interface()?);
                ucx
            }
            Tool::UcxShm => self.ucx("posix,cma,self"),
            Tool::Perftest => self.perftest()?,
            Tool::DropIn(link) => {
                let mut run = command(std::env::current_exe()?, "run -d");
                let rest = format!(
                    "-- {} -F -p {port} -s {size} -n {count} {}",
                    self.trial.perftest(),
                    self.server()
                );
                run.arg(self.site.device_name(link)).args(rest.split_whitespace());
                run
            }
            Tool::Floor(link) => self.floor(link)?,
            Tool::Stream(link) => self.stream(link)?,
            Tool::Mpi(transport, step) => self.mpi(transport, step)?,
            Tool::C(link) => {
                let program = self.site.setup.program(self.by_test("latency", "bandwidth"))?;
                let mut driver =
                    command(program, &format!("-p {port} -s {size} -n {count} {}", self.server()));
                driver.arg("-d").arg(self.site.device_name(link));
                driver
            }
            Tool::Xskrtt => {
                let client = format!("-c -n {count} --json");
                let options = if self.role == Role::Client { &client } else { "" };
                let mut xskrtt = command(std::env::current_exe()?, &format!("xskrtt {options}"));
                xskrtt
                    .arg(self.site.interface()?)
                    .args((self.role == Role::Client).then(|| peer.to_string()));
                xskrtt
            }
        })
    }

    pub fn readiness(&self, tool: Tool) -> Result<Ready> {
        Ok(match tool {
            Tool::Floor(_) => Ready::Says("ready"),
            Tool::Xskrtt => Ready::Says("serving on"),
            Tool::Perftest if self.is_iwarp()? => Ready::After(Duration::from_secs(2)),
            _ => Ready::Listening(self.port),
        })
    }

    fn iperf3(&self) -> Command {
        let Self {
            trial: &Trial { size, streams, contender, .. },
            length: Length { seconds, count },
            port,
            ..
        } = *self;
        let extent = match needs_count(contender, seconds) {
            true => format!("-n {}", (count * u64::from(size)).max(IPERF3_LEAST * u64::from(streams))),
            false => format!("-t {seconds}"),
        };
        let arguments = match self.role {
            Role::Server => format!("-s -1 -B {}", self.site.local),
            Role::Client => format!("-c {} -l {size} -P {streams} {extent} -J", self.site.peer),
        };
        command("iperf3", &format!("-p {port} -i 0 {arguments}"))
    }

    fn ucx(&self, transports: &str) -> Command {
        let Self { trial: &Trial { size, .. }, length, port, .. } = *self;
        let (test, count, warmup) = (self.by_test("tag_lat", "tag_bw"), length.count, length.warmup_count());
        let family = if self.site.peer.is_ipv6() { "-6" } else { "" };
        let arguments =
            format!("{} {family} -p {port} -t {test} -s {size} -n {count} -w {warmup} -f -v", self.server());
        let mut ucx = command("ucx_perftest", &arguments);
        ucx.env("UCX_TLS", transports);
        ucx
    }

    fn perftest(&self) -> Result<Command> {
        let Self { trial: &Trial { size, streams, .. }, length: Length { count, .. }, port, .. } = *self;
        let info = self.site.open(Link::Verbs)?.info().clone();
        let name = info.name.trim_start_matches("verbs:").split(',').next().unwrap_or_default();
        let (manager, server) = match info.link_layer {
            LinkLayer::Iwarp if self.role == Role::Client && self.site.peer.is_loopback() => {
                ("-R", info.gid.to_string())
            }
            LinkLayer::Iwarp => ("-R", self.server()),
            _ => ("", self.server()),
        };
        let pairs = if streams > 1 { format!("-q {streams}") } else { String::new() };
        let arguments = format!("-F {manager} {pairs} -p {port} -s {size} -n {count} {server}");
        let mut perftest = command(self.trial.perftest(), &arguments);
        perftest.arg("-d").arg(name);
        Ok(perftest)
    }

    fn is_iwarp(&self) -> Result<bool> {
        Ok(self.site.open(Link::Verbs)?.info().link_layer == LinkLayer::Iwarp)
    }

    fn floor(&self, link: Link) -> Result<Command> {
        let Site { local, peer, server_cpu, .. } = *self.site;
        let side = self.side();
        let place = match link {
            Link::Shm => server_cpu.to_string(),
            Link::Xdp => format!("{side} {} native", self.site.interface()?),
            _ => format!("{side} {local} {peer}"),
        };
        let (test, size, seconds) = (self.by_test("lat", "bw"), self.trial.size, self.length.seconds);
        Ok(command(self.site.setup.program("floor")?, &format!("{link}-{test} {size} {seconds} {place}")))
    }

    fn stream(&self, link: Link) -> Result<Command> {
        let server = if self.role == Role::Server { self.site.local } else { self.site.peer };
        let mut stream = command(self.site.setup.program("stream")?, self.side());
        let Sizes { smallest, largest } = self.trial.sizes();
        let rest = format!("{server} {} {smallest} {largest} {}", self.port, self.length.seconds);
        stream.arg(self.site.device_name(link)).args(rest.split(' '));
        Ok(stream)
    }

    /// mpirun starts every rank, those of another host through bench/programs/mpi-remote.
    fn mpi(&self, transport: MpiTransport, step: MpiStep) -> Result<Command> {
        const UCX: &str =
            "--mca btl self --mca pml ucx --mca osc ucx --mca pml_ucx_tls any --mca pml_ucx_devices any";
        let Site { setup, local, peer, server_cpu, server_namespace, .. } = self.site;
        let (interface, ranks) = (self.site.interface()?, step.ranks());
        let options = match transport {
            MpiTransport::Adverb | MpiTransport::LocalAdverb => {
                format!("{UCX} -x UCX_TLS=rc_verbs,ud_verbs,self")
            }
            MpiTransport::Tcp | MpiTransport::LocalTcp => {
                "--mca pml ob1 --mca btl tcp,self --mca osc pt2pt".into()
            }
            MpiTransport::UcxTcp => format!("{UCX} -x UCX_TLS=tcp,self -x UCX_NET_DEVICES={interface}"),
            MpiTransport::UcxShm => format!("{UCX} -x UCX_TLS=posix,cma,self"),
        };
        let mut mpirun =
            command("mpirun", &format!("--allow-run-as-root --bind-to none -np {ranks} {options}"));
        let device = if transport.is_on_one_host() {
            // With more ranks than slots, Open MPI's ranks yield while they wait.
            mpirun.args(["--host", "localhost:2", "--oversubscribe"]).arg(setup.program("mpi-rank")?);
            mpirun.args([host::allowed_cpus()?[0], *server_cpu].map(|cpu| cpu.to_string()));
            "auto".into()
        } else {
            let namespace = server_namespace.as_ref().context("MPI is measured only on a veth pair")?;
            mpirun.args(["--host", &format!("{local},{peer}"), "--mca", "plm_rsh_agent"]);
            mpirun.arg(setup.program("mpi-remote")?);
            mpirun.env("REMOTE_NAMESPACE", namespace).env("REMOTE_CPU", server_cpu.to_string());
            format!("udp:{interface}")
        };
        if transport.is_adverb() {
            mpirun.arg(std::env::current_exe()?).args([
                "run",
                "-d",
                &(device + setup.options(Link::Udp)),
                "--",
            ]);
        }
        mpirun.arg(setup.program("mpi-work")?);
        mpirun.args([step.to_string(), self.trial.size.to_string(), self.length.seconds.to_string()]);
        Ok(mpirun)
    }

    fn side(&self) -> &'static str {
        if self.role == Role::Server { "server" } else { "client" }
    }

    /// The server's address on a client's command line, and nothing on a server's.
    fn server(&self) -> String {
        if self.role == Role::Client { self.site.peer.to_string() } else { String::new() }
    }

    fn by_test(&self, latency: &'static str, bandwidth: &'static str) -> &'static str {
        if self.trial.test == Test::Latency { latency } else { bandwidth }
    }
}
