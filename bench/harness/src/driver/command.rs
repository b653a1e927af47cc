//! `lat` and `bw` from start to finish: open, meet, measure each size, print.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, SocketAddrV6, TcpListener};

use adverb::raw::Device;
use adverb::{DeviceInfo, DeviceKind, Wire};
use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::device_name;
use super::latency::Samples;
use super::layout::Layout;
use super::options::Options;
use super::plan::{Plan, Test, Transport};
use super::session::{Session, list};
use super::sizes::Sizes;
use crate::control::{self, Channel, Role, printable};
use crate::results::{Clock, Document, Measurement, SCHEMA, Side};
use crate::stats::figure;
use crate::usage::Usage;
use crate::{host, interrupt};

/// What differs between `lat` and `bw`.
pub trait Presenter {
    const COMMAND: &str;

    /// The lines above the table's rows.
    fn heading(&self, plan: &Plan) -> String;

    fn row(&self, plan: &Plan, result: &Measurement) -> String;

    /// Where the client collects the next size's round trips.
    fn samples(&self, _plan: &Plan) -> Samples {
        Samples::default()
    }

    /// Takes them once they are complete.
    fn take_samples(&mut self, _plan: &Plan, _samples: Samples) -> Result<()> {
        Ok(())
    }
}

/// The plan at each size that was asked for. Any mistake in them is found before anything is opened.
pub fn plans(options: &Options, plan: &Plan) -> Result<Vec<Plan>> {
    let sizes = match &options.size[..] {
        _ if options.all => (1..=23).map(|bits| Sizes::from(1 << bits)).collect(),
        [] => vec![plan.sizes()],
        sizes => sizes.to_vec(),
    };
    let checked = |sizes| {
        let plan = plan.clone().with_sizes(sizes);
        plan.validate().and_then(|()| Layout::new(&plan)).map_err(|error| Usage(error.to_string()))?;
        Ok(plan)
    };
    sizes.into_iter().map(checked).collect()
}

pub fn run<P: Presenter>(options: &Options, plans: Vec<Plan>, presenter: &mut P) -> Result<()> {
    interrupt::catch()?;
    // Pinning first puts the memory on this core's node, and the progress thread on this core.
    options.cpu.map(host::pin).transpose()?;
    let name = name_device(options)?;
    let (device, mut channel) = match &options.server {
        Some(server) => call(&name, &control::resolve(server, options.port)?, P::COMMAND)?,
        None => {
            let device = Device::open(&name)?;
            let listener = listen(device.info(), options.port)?;
            eprintln!("Listening on {} with {}", listener.local_addr()?, device.info().name);
            (device, Channel::accept(&listener, P::COMMAND)?)
        }
    };
    let mut document = Document { schema: SCHEMA, ..Document::default() };
    let outcome = channel
        .reporting(|channel| converse(options, plans, presenter, (&device, &name), channel, &mut document));
    let interrupted = interrupt::is_raised() || channel.is_stopping();
    document.context.interrupted = interrupted;
    document.context.notes = notes(&document);
    if (outcome.is_ok() || interrupted) && !document.results.is_empty() {
        if options.json {
            println!("{}", serde_json::to_string_pretty(&document)?);
        } else {
            print_counters(&document.results);
        }
    }
    outcome?;
    interrupt::check()?;
    ensure!(!interrupted, "{} was interrupted", channel.role().peer());
    Ok(())
}

fn notes(document: &Document) -> Vec<String> {
    let cut_short = document.context.interrupted.then(|| "The run was interrupted before its end.".into());
    document.note_on_faults().into_iter().chain(cut_short).collect()
}

/// Opens the device first, so that a mistake in its name does not use up the server's one run.
fn call(name: &str, addresses: &[SocketAddr], command: &str) -> Result<(Device, Channel)> {
    let open_toward = |server: IpAddr| Device::open(&format!("{name},peer={server}"));
    let mut device = open_toward(addresses[0].ip())?;
    let channel = Channel::connect(addresses, command)?;
    let reached = channel.peer_address()?.ip();
    if reached != addresses[0].ip() {
        drop(device);
        device = open_toward(reached)?;
    }
    Ok((device, channel))
}

fn name_device(options: &Options) -> Result<String> {
    let name =
        options.perftest.apply(&device_name::complete(options.device.as_deref().unwrap_or_default()))?;
    let Some(path) = &options.pcap else { return Ok(name) };
    let path = path.to_str().filter(|path| !path.contains(','));
    let path = path.context(Usage("the path after --pcap must be UTF-8 text without a comma".into()))?;
    Ok(format!("{name},pcap={path}"))
}

/// On the device's own address; for `shm` on loopback, and for `verbs` on every address, as perftest does.
fn listen(info: &DeviceInfo, port: u16) -> Result<TcpListener> {
    match (info.kind, info.gid.ip()) {
        (DeviceKind::Shm, _) => control::listen((Ipv4Addr::LOCALHOST, port).into()),
        (DeviceKind::Verbs, _) => control::listen_everywhere(port),
        (_, ip @ IpAddr::V6(v6)) if v6.is_unicast_link_local() => {
            let scope = host::interface_of(ip).and_then(|interface| interface.index).unwrap_or(0);
            control::listen(SocketAddrV6::new(v6, port, 0, scope).into())
        }
        (_, ip) => control::listen(SocketAddr::new(ip, port)),
    }
}

/// Fills in `document` as it goes, so that an interrupted run has what came before.
fn converse<P: Presenter>(
    options: &Options,
    mut plans: Vec<Plan>,
    presenter: &mut P,
    (device, name): (&Device, &str),
    channel: &mut Channel,
    Document { results, context, .. }: &mut Document,
) -> Result<()> {
    let role = channel.role();
    let here = host::describe(channel.local_address()?.ip(), options.cpu);
    let mtu = here.nic.as_ref().map(|nic| nic.mtu).filter(|_| device.info().kind != DeviceKind::Shm);
    let there = channel.exchange(&here)?;
    *context = match role {
        Role::Client => host::context(P::COMMAND, here, there),
        Role::Server => host::context(P::COMMAND, there, here),
    };
    if role == Role::Client && plans[0].test == Test::Latency {
        context.clock = Some(host::clock());
    }
    channel.stop_gently();
    let mut session = Session::start(device, name, channel)?;
    session.shows_progress = options.progress;
    if plans[0].transport == Transport::Ud && options.size.is_empty() {
        // Sizes that the user did not spell out shrink to one packet.
        let most = session.max_mtu.min(plans[0].mtu.unwrap_or(u32::MAX));
        plans.iter_mut().for_each(|plan| plan.size = plan.size.min(most));
        plans.dedup_by_key(|plan| plan.size);
    }

    let mut plans = plans.into_iter();
    loop {
        let mut samples = None;
        let next = match (role, plans.next().filter(|_| !session.is_stopping())) {
            (Role::Server, _) => session.serve()?,
            (Role::Client, None) => session.end().map(|()| None)?,
            (Role::Client, Some(plan)) => {
                let result = session.measure(&plan, samples.insert(presenter.samples(&plan)))?;
                Some((plan, result))
            }
        };
        let Some((plan, result)) = next else { return Ok(()) };
        if result.messages == 0 && session.is_stopping() {
            continue;
        }
        let [mine, theirs] = session.devices.clone().map(|device| vec![device]);
        (context.client.devices, context.server.devices) =
            if role == Role::Client { (mine, theirs) } else { (theirs, mine) };
        let settings = settings(&plan, &session, device.info());
        if results.is_empty() {
            context.settings = settings.clone();
            if options.verify && !plan.verify {
                eprintln!("Nothing is verified: --verify goes on the client's command line");
            }
            if !options.json {
                print_preamble(&session, role, &context.clock);
                println!("{}", presenter.heading(&plan));
            }
        }
        context.settings.retain(|name, value| settings.get(name) == Some(value));
        if !options.json {
            println!("{}{}", presenter.row(&plan, &result), remarks(&result));
        }
        results.push(Measurement { mtu: mtu.filter(|_| result.wire != Wire::Shm.to_string()), ..result });
        samples.map(|samples| presenter.take_samples(&plan, samples)).transpose()?;
    }
}

fn settings(plan: &Plan, session: &Session<'_>, info: &DeviceInfo) -> BTreeMap<String, Value> {
    let settings = [
        ("op", json!(plan.op)),
        ("connection", json!(plan.transport)),
        ("warmup_seconds", json!(plan.warmup_seconds)),
        ("tx_depth", json!(plan.tx_depth())),
        ("rx_depth", json!(plan.rx_depth())),
        ("post_list", json!(plan.post_list())),
        ("cq_mod", json!(plan.cq_mod())),
        ("inline", json!(plan.inline_limit(info.limits.max_inline) > 0)),
        ("path_mtu", json!(session.path_mtu)),
        ("bidirectional", json!(plan.bidirectional)),
        ("fence", json!(plan.fence)),
        ("cm", json!(plan.cm || session.needs_cm)),
        ("srq", json!(plan.srq)),
        ("events", json!(plan.events)),
        ("verify", json!(plan.verify)),
        ("qp_timeout", json!(plan.timeout)),
        ("retry_count", json!(plan.retry_count)),
        ("rate", json!(plan.rate)),
        ("load", json!(plan.load)),
    ];
    settings
        .into_iter()
        .filter(|(_, value)| !value.is_null())
        .map(|(name, value)| (name.into(), value))
        .collect()
}

fn print_preamble(session: &Session<'_>, role: Role, clock: &Option<Clock>) {
    let names = if role == Role::Client { ["Client", "Server"] } else { ["Server", "Client"] };
    for (name, device) in names.iter().zip(&session.devices) {
        println!(
            "{name}:   {}",
            printable(&format!("{} ({}; {})", device.name, device.description, device.pages))
        );
    }
    if let Some(mtu) = session.path_mtu {
        println!("Path MTU: {mtu}");
    }
    if let Some(clock) = clock {
        println!(
            "Clock:    {} ({}); each sample includes one reading, {:.0} ns",
            clock.name, clock.source, clock.read_ns
        );
    }
    println!();
}

/// Both sides' CPU use, as the last two columns of a table.
pub fn cpu_columns(result: &Measurement) -> String {
    let column = |side: &Option<Side>| {
        format!("{:>11}", side.as_ref().map_or("-".into(), |side| format!("{:.0}%", side.cpu_percent)))
    };
    format!("{} {}", column(&result.client), column(&result.server))
}

fn remarks(result: &Measurement) -> String {
    let remarks = [
        (!result.wire.is_empty()).then(|| format!("  {}", result.wire)),
        (!result.faults.is_empty()).then(|| format!("  with faults on purpose: {}", result.faults)),
        result.lost.map(|lost| format!("  {lost} lost")),
        result.load_gbit_per_s.map(|load| format!("  beside {} Gbit/s", figure(load))),
        result.verified_bytes.map(|bytes| format!("  {bytes} bytes verified")),
    ];
    remarks.into_iter().flatten().collect()
}

fn print_counters(results: &[Measurement]) {
    let totals = [
        Side::total_counters(results.iter().flat_map(|result| &result.client)),
        Side::total_counters(results.iter().flat_map(|result| &result.server)),
    ];
    for (name, total) in ["\nClient", "Server"].iter().zip(totals).filter(|(_, total)| !total.is_empty()) {
        println!("{name} counters: {}", list(&total));
    }
    for result in results {
        for (name, side) in [("Client", &result.client), ("Server", &result.server)] {
            for (index, counters) in side.iter().flat_map(|side| side.qp_counters.iter().enumerate()) {
                let size =
                    result.size_range.map_or(result.size.to_string(), |[from, to]| format!("{from}-{to}"));
                println!("{name} queue pair {index} at {size} bytes: {}", list(counters));
            }
        }
    }
}
